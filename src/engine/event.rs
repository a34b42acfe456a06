//! What the engine reports: about one request, and about itself.

use std::time::Duration;

use kiln_base::Error;
use kiln_text::sample::Probabilities;

#[derive(Debug)]
pub enum Event {
    /// The request has been queued. This is always the first event.
    Queued {
        ahead: usize,
    },
    /// The reply has started to run, or another chunk of its prompt has been prefilled.
    Prefill {
        choice: usize,
        done: usize,
        cached: usize,
        total: usize,
    },
    /// The scores of the prompt's next tokens, if they were asked for. The first token has none.
    Scored {
        choice: usize,
        logprobs: Vec<Probabilities>,
    },
    /// What one step gave. Text may be held back, so `parts` need not spell `tokens`.
    Output {
        choice: usize,
        parts: Vec<kiln_text::Event>,
        /// The new tokens, which never include the one that ends the turn.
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

impl Event {
    /// Estimates the memory that the event takes while it waits to be read.
    pub(crate) fn bytes(&self) -> usize {
        /// This allows for a token's id and text, and for their allocations.
        const TOKEN_BYTES: usize = 128;
        let (tokens, logprobs) = match self {
            Self::Output {
                tokens, logprobs, ..
            } => (tokens.len(), &logprobs[..]),
            Self::Scored { logprobs, .. } => (logprobs.len(), &logprobs[..]),
            _ => (0, &[][..]),
        };
        let alternatives = logprobs.iter().map(|it| size_of_val(&it.top[..]));
        size_of::<Self>() + tokens * TOKEN_BYTES + alternatives.sum::<usize>()
    }
}

#[derive(Clone, Debug)]
pub struct Finish {
    /// The [slot](crate::SlotStatus) that the reply last ran in, if it ever ran.
    pub slot: Option<usize>,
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
    /// The prompt tokens that came from the prefix cache.
    pub cached: usize,
    /// The generated tokens, including the one that ended the turn.
    pub generated: usize,
    pub drafted: usize,
    pub accepted: usize,
    /// The tokens that were dropped to make room in the context.
    pub dropped: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Timings {
    pub queued: Duration,
    /// The time from the start of prefill to the first token.
    pub prefill: Duration,
    pub decode: Duration,
}

#[derive(Clone, Debug, Default)]
pub struct Stats {
    pub waiting: usize,
    pub running: usize,
    /// The [callers](crate::Caller) that have a job waiting or running.
    pub callers: usize,
    pub pages: usize,
    /// The KV cache pages that running sequences hold.
    pub pages_used: usize,
    /// The pages that only the prefix cache holds, and gives up on demand.
    pub pages_cached: usize,
    /// The host memory that the prefix cache takes.
    pub host_bytes: usize,

    // The rest are totals since the model was loaded. Each choice counts as a request.
    pub requests: u64,
    pub cancelled: u64,
    pub failed: u64,
    pub preemptions: u64,
    pub steps: u64,
    /// The steps of the projector: one for each tile of a picture, say.
    pub encoder_passes: u64,
    /// The sum over the steps of the sequences in each.
    pub batched_sequences: u64,
    /// The most tokens that a sequence has had.
    pub longest_sequence: usize,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub generated_tokens: u64,
    pub drafts: u64,
    pub drafted_tokens: u64,
    pub accepted_tokens: u64,
    pub prefill_time: Duration,
    pub decode_time: Duration,
}

impl Stats {
    /// Adds the counts of requests and the totals of another engine, and not its memory.
    pub fn absorb(&mut self, other: &Self) {
        macro_rules! add {
            ($($field:ident)*) => { $(self.$field += other.$field;)* };
        }
        add!(waiting running callers requests cancelled failed preemptions steps batched_sequences);
        add!(prompt_tokens cached_tokens generated_tokens drafts drafted_tokens accepted_tokens);
        add!(prefill_time decode_time);
        self.longest_sequence = self.longest_sequence.max(other.longest_sequence);
    }
}
