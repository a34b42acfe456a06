//! Log-probabilities in OpenAI's shape, which llama.cpp and Ollama have taken over.

use kiln_text::Tokenizer;
use kiln_text::sample::Probabilities;
use serde_json::{Value, json};

use super::http::{Answer, ApiError, Body};

const MAX_ALTERNATIVES: usize = 100;
/// In a reply that is not streamed, where each takes over a kilobyte until all are sent.
const MAX_GATHERED: usize = 500_000;
/// JSON has no infinity. This is what OpenAI gives in its place.
const IMPOSSIBLE: f32 = -9999.0;

/// How many alternatives `field` asks for.
pub fn alternatives(body: &Body, field: &str) -> Answer<Option<usize>> {
    match body.get(field)? {
        Some(count) if count > MAX_ALTERNATIVES => Err(ApiError::invalid(
            field,
            format!("{field} cannot be {count}; use 0 to {MAX_ALTERNATIVES}"),
        )),
        count => Ok(count),
    }
}

/// From `logprobs` and `top_logprobs`.
pub fn wanted(body: &Body) -> Answer<Option<usize>> {
    match (body.flag("logprobs")?, alternatives(body, "top_logprobs")?) {
        (true, count) => Ok(count.or(Some(0))),
        (false, None | Some(0)) => Ok(None),
        (false, _) => Err(ApiError::invalid(
            "top_logprobs",
            "set logprobs to true as well",
        )),
    }
}

/// `count` is of tokens and their alternatives, in all the choices of a request.
pub fn check_gathered(count: usize) -> Answer<()> {
    match count {
        ..=MAX_GATHERED => Ok(()),
        _ => Err(ApiError::invalid(
            "stream",
            format!(
                "a whole reply holds at most {MAX_GATHERED} log-probabilities; stream it, or lower max_tokens"
            ),
        )),
    }
}

pub fn finite(logprob: f32) -> f32 {
    logprob.max(IMPOSSIBLE)
}

pub fn entries(tokenizer: &Tokenizer, tokens: &[u32], logprobs: &[Probabilities]) -> Vec<Value> {
    let describe = |&(id, logprob): &(u32, f32)| {
        let bytes = tokenizer.token_bytes(id);
        json!({ "id": id, "token": String::from_utf8_lossy(&bytes), "bytes": bytes, "logprob": finite(logprob) })
    };
    let entry = |(&token, chances): (&u32, &Probabilities)| {
        let mut entry = describe(&(token, chances.logprob));
        entry["top_logprobs"] = chances.top.iter().map(describe).collect();
        entry
    };
    tokens.iter().zip(logprobs).map(entry).collect()
}
