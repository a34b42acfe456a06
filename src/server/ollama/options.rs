//! The fields that Ollama's requests share.

use kiln_engine::{Defaults, Overflow, Request};
use kiln_text::sample::Settings;
use kiln_text::{Conversation, Grammar};
use serde_json::Value;

use crate::http::{ApiError, ApiResult, JsonBody};
use crate::models::{KeepAlive, LeaseRequest};
use crate::{fields, logprobs};

/// Go's clients send both the field and its older name, one of them empty.
pub fn model_name(body: &JsonBody) -> ApiResult<Option<String>> {
    let names: [Option<String>; 2] = [body.get("model")?, body.get("name")?];
    Ok(names.into_iter().flatten().find(|name| !name.is_empty()))
}

pub fn lease_request(body: &JsonBody) -> ApiResult<LeaseRequest> {
    let keep_alive = match body.at("keep_alive") {
        Value::Null => None,
        given => {
            let seconds = given.as_f64().or_else(|| parse_duration(given.as_str()?));
            let invalid =
                || ApiError::invalid("keep_alive", "use seconds, or a time such as 5m or 1h30m");
            Some(KeepAlive::from_seconds(seconds.ok_or_else(invalid)?))
        }
    };
    Ok(LeaseRequest {
        name: model_name(body)?,
        context: context(body)?,
        keep_alive,
    })
}

fn context(body: &JsonBody) -> ApiResult<Option<usize>> {
    let tokens = body.get::<i64>("options.num_ctx")?;
    Ok(tokens
        .filter(|&count| count > 0)
        .map(|count| count as usize))
}

/// Parses a duration in Go's syntax, or a bare number, into seconds.
pub fn parse_duration(text: &str) -> Option<f64> {
    const UNITS: [(&str, f64); 7] = [
        ("ns", 1e-9),
        ("us", 1e-6),
        ("µs", 1e-6),
        ("ms", 1e-3),
        ("s", 1.0),
        ("m", 60.0),
        ("h", 3600.0),
    ];
    if let Ok(seconds) = text.parse::<f64>() {
        return seconds.is_finite().then_some(seconds);
    }
    let (sign, mut rest) = text
        .strip_prefix('-')
        .map_or((1.0, text), |rest| (-1.0, rest));
    let mut seconds = 0.0;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit() && c != '.')?);
        let (unit, size) = UNITS.iter().find(|(unit, _)| tail.starts_with(unit))?;
        seconds += number.parse::<f64>().ok()? * size;
        rest = &tail[unit.len()..];
        if rest.is_empty() {
            return Some(sign * seconds);
        }
    }
}

/// Reads all of a request but its prompt and its [`Shifting`]. Options for threads and devices are ignored, because they
/// belong to the server and do not change the answer.
pub fn request(body: &JsonBody) -> ApiResult<Request> {
    let mut sampling: Settings = body.get("options")?.unwrap_or_default();
    sampling.n_probs = logprobs::requested(body)?;
    let grammar = match body.at("format") {
        Value::Null => None,
        Value::String(name) if name.is_empty() => None,
        Value::String(name) if name == "json" => Some(fields::any_object()),
        schema @ Value::Object(_) => Some(Grammar::LenientJsonSchema(schema.clone())),
        _ => return Err(ApiError::invalid("format", "use \"json\" or a JSON schema")),
    };
    Ok(Request {
        sampling,
        max_tokens: match fields::token_limit(body, "options.num_predict")? {
            // 0 is Go's value for a number that was never set.
            Some(0) => None,
            // A negative number lifts the model's own limit too.
            None if !body.at("options.num_predict").is_null() => Some(usize::MAX),
            limit => limit,
        },
        stop: fields::strings(body, "options.stop")?,
        context: context(body)?,
        grammar,
        ..Request::default()
    })
}

/// What a request wants done when its context is too short.
pub struct Shifting {
    truncate: Option<bool>,
    shift: Option<bool>,
    keep: Option<i64>,
}

impl Shifting {
    /// With `is_default`, both the prompt and the reply may lose their oldest tokens, as in Ollama.
    pub fn read(body: &JsonBody, is_default: bool) -> ApiResult<Self> {
        Ok(Self {
            truncate: body.get("truncate")?.or(is_default.then_some(true)),
            shift: body.get("shift")?,
            keep: body.get("options.num_keep")?,
        })
    }

    pub fn overflow(&self, defaults: &Defaults) -> Option<Overflow> {
        let keep = self
            .keep
            .map_or(Some(defaults.keep), |count| count.try_into().ok());
        Some(match self.truncate.or(self.shift)? {
            true if self.shift == Some(false) => Overflow::Truncate { keep },
            true => Overflow::Shift { keep },
            false => Overflow::Stop,
        })
    }
}

pub fn set_thinking(body: &JsonBody, conversation: &mut Conversation) -> ApiResult<()> {
    match body.at("think") {
        Value::Null => {}
        Value::Bool(is_on) => fields::set_thinking(conversation, *is_on),
        Value::String(effort) => fields::set_effort(conversation, Some(effort.clone())),
        _ => {
            return Err(ApiError::invalid(
                "think",
                "use true, false, or a level such as \"low\"",
            ));
        }
    }
    Ok(())
}

#[test]
fn durations_are_read_as_go_writes_them() {
    let valid = [
        ("5m", 300.0),
        ("1h30m", 5400.0),
        ("1.5s", 1.5),
        ("250ms", 0.25),
        ("-1m", -60.0),
        ("0", 0.0),
    ];
    for (text, seconds) in valid {
        assert_eq!(parse_duration(text), Some(seconds), "{text}");
    }
    for text in ["", "-", "m", "5 m", "5d", "1h30", "NaN", "1..2s"] {
        assert_eq!(parse_duration(text), None, "{text}");
    }
}
