//! What the engine reports: about one request, and about itself.

use std::time::Duration;

use kiln_base::Error;
use kiln_text::sample::Probabilities;

#[derive(Debug)]
pub enum Event {
    /// Always the first.
    Queued {
        ahead: usize,
    },
    /// Another piece of the prompt has been read.
    Prefill {
        choice: usize,
        done: usize,
        cached: usize,
        total: usize,
    },
    /// What one step gave. Text may be held back, so `parts` need not spell `tokens`.
    Output {
        choice: usize,
        parts: Vec<kiln_text::Event>,
        /// Never the token that ends the turn.
        tokens: Vec<u32>,
        /// One for each token, if they were asked for.
        logprobs: Vec<Probabilities>,
    },
    Finished {
        choice: usize,
        finish: Finish,
    },
    /// Ends every choice of the request.
    Failed(Error),
}

#[derive(Clone, Debug)]
pub struct Finish {
    pub reason: Reason,
    /// False if the text was cut off inside its grammar.
    pub conforms: bool,
    pub usage: Usage,
    pub timings: Timings,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reason {
    EndOfTurn,
    ToolCalls,
    StopString(String),
    Limit,
    ContextFull,
    Cancelled,
}

/// Counts of tokens.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub prompt: usize,
    /// Of the prompt, those that did not have to be computed.
    pub cached: usize,
    /// With the one that ended the turn.
    pub generated: usize,
    pub drafted: usize,
    pub accepted: usize,
    /// Forgotten to make room in the context.
    pub dropped: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Timings {
    pub queued: Duration,
    /// Up to the first token.
    pub prefill: Duration,
    pub decode: Duration,
}

#[derive(Clone, Debug, Default)]
pub struct Stats {
    pub waiting: usize,
    pub running: usize,
    pub pages: usize,
    /// By running sequences.
    pub pages_used: usize,
    /// By the prefix cache alone, which gives them up on demand.
    pub pages_cached: usize,
    /// Of the prefix cache.
    pub host_bytes: usize,

    // The rest are totals since the model was loaded. Each choice counts as a request.
    pub requests: u64,
    pub cancelled: u64,
    pub failed: u64,
    pub preemptions: u64,
    pub steps: u64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub generated_tokens: u64,
    pub drafted_tokens: u64,
    pub accepted_tokens: u64,
    pub prefill_time: Duration,
    pub decode_time: Duration,
}
