//! Log-probabilities in OpenAI's shape, which llama.cpp and Ollama have taken over.

use kiln_text::Tokenizer;
use kiln_text::sample::Probabilities;
use serde_json::{Value, json};

use super::http::{ApiError, ApiResult, JsonBody};

const MAX_ALTERNATIVES: usize = 100;
/// The most log-probabilities in a reply that is not streamed. Each takes over a kilobyte of memory
/// until the reply is sent.
const MAX_GATHERED: usize = 500_000;
/// JSON has no infinity, so OpenAI gives this value in place of the logarithm of 0.
const MIN_LOGPROB: f32 = -9999.0;

/// How many alternatives `field` asks for.
pub fn alternatives(body: &JsonBody, field: &str) -> ApiResult<Option<usize>> {
    match body.get(field)? {
        Some(count) if count > MAX_ALTERNATIVES => Err(ApiError::invalid(
            field,
            format!("{field} cannot be {count}; use 0 to {MAX_ALTERNATIVES}"),
        )),
        count => Ok(count),
    }
}

/// Reads `logprobs` and `top_logprobs`: the number of alternatives, or `None` if they are off.
pub fn requested(body: &JsonBody) -> ApiResult<Option<usize>> {
    match (body.flag("logprobs")?, alternatives(body, "top_logprobs")?) {
        (true, count) => Ok(count.or(Some(0))),
        (false, None | Some(0)) => Ok(None),
        (false, _) => Err(ApiError::invalid(
            "top_logprobs",
            "set logprobs to true as well",
        )),
    }
}

/// `count` includes the sampled tokens and their alternatives, in all the choices of a request.
pub fn check_gathered(count: usize) -> ApiResult<()> {
    match count {
        ..=MAX_GATHERED => Ok(()),
        _ => Err(ApiError::invalid(
            "stream",
            format!(
                "a whole reply holds at most {MAX_GATHERED} log-probabilities; stream it, or \
                 lower max_tokens"
            ),
        )),
    }
}

pub fn finite(logprob: f32) -> f32 {
    logprob.max(MIN_LOGPROB)
}

pub fn entries(tokenizer: &Tokenizer, tokens: &[u32], logprobs: &[Probabilities]) -> Vec<Value> {
    let describe = |&(id, logprob): &(u32, f32)| {
        let bytes = tokenizer.token_bytes(id);
        let token = String::from_utf8_lossy(&bytes);
        json!({ "id": id, "token": token, "bytes": bytes, "logprob": finite(logprob) })
    };
    let entry = |(&token, probabilities): (&u32, &Probabilities)| {
        let mut entry = describe(&(token, probabilities.logprob));
        entry["top_logprobs"] = probabilities.top.iter().map(describe).collect();
        entry
    };
    tokens.iter().zip(logprobs).map(entry).collect()
}
