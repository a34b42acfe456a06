//! The parameters that a Modelfile can set, and their types.

use kiln_base::{Error, Result, quoted};
use serde_json::Value;

#[derive(Clone, Copy, PartialEq)]
enum Type {
    Whole,
    Number,
    Switch,
    Texts,
}

/// The sampler's parameters, which have the same names in Kiln.
pub const SAMPLING: [&str; 10] = [
    "temperature",
    "top_p",
    "min_p",
    "typical_p",
    "repeat_penalty",
    "presence_penalty",
    "frequency_penalty",
    "top_k",
    "repeat_last_n",
    "seed",
];

/// Ollama once had these, and now ignores them.
const DEPRECATED: &str = "penalize_newline low_vram f16_kv logits_all vocab_only use_mlock \
                          mirostat mirostat_tau mirostat_eta";

fn type_of(name: &str) -> Option<Type> {
    Some(match name {
        "top_k" | "repeat_last_n" | "seed" | "num_ctx" | "num_predict" | "num_keep"
        | "num_batch" | "num_gpu" | "main_gpu" | "num_thread" | "draft_num_predict" => Type::Whole,
        _ if SAMPLING.contains(&name) => Type::Number,
        "use_mmap" => Type::Switch,
        "stop" => Type::Texts,
        _ => return None,
    })
}

pub fn is_known(name: &str) -> bool {
    type_of(name).is_some()
}

pub fn is_deprecated(name: &str) -> bool {
    DEPRECATED.split_whitespace().any(|known| known == name)
}

/// Reads the value on a `PARAMETER` line.
pub fn parse(name: &str, text: &str) -> Result<Value> {
    let kind = type_of(name).ok_or_else(|| {
        let name = quoted(name);
        Error::Input(format!(
            "{name} is not a parameter; use one such as temperature or num_ctx"
        ))
    })?;
    let value = match (kind, &*text.to_ascii_lowercase()) {
        (Type::Texts, _) => Some(Value::from([text])),
        (Type::Switch, "true" | "t" | "1") => Some(true.into()),
        (Type::Switch, "false" | "f" | "0") => Some(false.into()),
        _ => (text.parse::<i64>().ok().map(Value::from))
            .or(text.parse::<f64>().ok().map(Value::from)),
    };
    normalize(
        name,
        &value.filter(|it| !it.is_null()).unwrap_or(text.into()),
    )
}

/// Checks the type of a parameter's value. As in Ollama, a whole number loses any fraction.
pub fn normalize(name: &str, value: &Value) -> Result<Value> {
    let remedy = match (type_of(name), value) {
        (Some(Type::Whole), Value::Number(number)) => {
            let whole = number.as_i64().or(number.as_f64().map(|it| it as i64));
            return Ok(whole.into());
        }
        (Some(Type::Texts), Value::String(_)) => return Ok([value.clone()].into()),
        (Some(Type::Texts), Value::Array(items)) if items.iter().all(Value::is_string) => None,
        (None, _)
        | (Some(Type::Number), Value::Number(_))
        | (Some(Type::Switch), Value::Bool(_)) => None,
        (Some(Type::Whole), _) => Some("a whole number"),
        (Some(Type::Number), _) => Some("a number"),
        (Some(Type::Switch), _) => Some("true or false"),
        (Some(Type::Texts), _) => Some("a list of strings"),
    };
    remedy.map_or(Ok(value.clone()), |remedy| {
        let shown = quoted(
            &value
                .as_str()
                .map_or_else(|| value.to_string(), String::from),
        );
        Err(Error::Input(format!(
            "{name} cannot be {shown}; use {remedy}"
        )))
    })
}
