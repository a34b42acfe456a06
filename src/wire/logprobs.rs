//! Log-probabilities in OpenAI's shape, which llama.cpp and Ollama have taken over.

use kiln_engine::{Engine, Event, Request};
use kiln_text::Tokenizer;
use kiln_text::sample::Probabilities;
use serde_json::{Value, json};

use crate::{ApiError, ApiResult, Body};

const MAX_ALTERNATIVES: usize = 100;
/// The most log-probabilities in a reply that is not streamed. Each takes over a kilobyte of memory
/// until the reply is sent.
const MAX_GATHERED: usize = 500_000;
/// JSON has no infinity, so OpenAI gives this value in place of the logarithm of 0.
const MIN_LOGPROB: f32 = -9999.0;

/// How many alternatives `field` asks for.
pub fn alternatives(body: &Body, field: &str) -> ApiResult<Option<usize>> {
    match body.get(field)? {
        Some(count) if count > MAX_ALTERNATIVES => Err(ApiError::invalid(
            field,
            format!("{field} cannot be {count}; use 0 to {MAX_ALTERNATIVES}"),
        )),
        count => Ok(count),
    }
}

/// Reads `logprobs` and `top_logprobs`: the number of alternatives, or `None` if they are off.
pub fn requested(body: &Body) -> ApiResult<Option<usize>> {
    match (body.flag("logprobs")?, alternatives(body, "top_logprobs")?) {
        (true, count) => Ok(count.or(Some(0))),
        (false, None | Some(0)) => Ok(None),
        (false, _) => Err(ApiError::invalid(
            "top_logprobs",
            "set logprobs to true as well",
        )),
    }
}

/// Counts the log-probabilities of a reply that is not streamed: those of the sampled tokens and their
/// alternatives, in all its choices. A reply with no token limit may well be short, so it is refused
/// only once it has grown too large.
#[derive(Default)]
pub struct Tally {
    /// How many the requests' own token limits allow for.
    asked: usize,
    gathered: usize,
}

impl Tally {
    pub fn expect(&mut self, engine: &Engine, request: &Request) {
        let tokens = (request.max_tokens.unwrap_or(0)).min(engine.context_for(request));
        let each = request.sampling.n_probs.map_or(0, |count| count + 1);
        let own = (request.choices.max(1) * each).saturating_mul(tokens);
        self.asked = self.asked.saturating_add(own);
    }

    pub fn count(&mut self, event: &Event) -> ApiResult<()> {
        if let Event::Output { logprobs, .. } | Event::Scored { logprobs, .. } = event {
            self.gathered += logprobs.iter().map(|it| it.top.len() + 1).sum::<usize>();
        }
        match self.asked.max(self.gathered) {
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
