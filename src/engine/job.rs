//! One reply that is being generated: its tokens, its sampler, and the events that it sends its
//! caller.

use std::sync::Arc;
use std::time::Instant;

use kiln_base::{Error, Result};
use kiln_text::sample::{Probabilities, Sampler};
use kiln_text::{Reply, Tokenizer};

use super::event::{Event, Finish, Reason, Timings, Usage};
use super::link::{Client, QueueSlot};
use super::prompter::Shift;
use super::step_logits::StepLogits;

pub struct Job {
    pub client: Arc<Client>,
    pub slot: QueueSlot,
    pub choice: usize,
    /// The prompt and the reply so far. The next step feeds those that are not in the KV cache yet:
    /// prompt tokens, tokens that a grammar forced, or tokens lost to preemption or a context
    /// shift.
    pub tokens: Vec<u32>,
    pub sampler: Sampler,
    pub reply: Reply,
    pub rules: JobRules,
    pub usage: Usage,
    pub clock: Clock,
    /// What has been sampled, and not yet sent to the caller.
    pub unsent: Unsent,
}

/// What the choices of a request have in common.
#[derive(Clone)]
pub struct JobRules {
    pub tokenizer: Arc<Tokenizer>,
    pub max_tokens: usize,
    pub context: usize,
    pub shift: Option<Shift>,
    pub uses_cache: bool,
    /// Whether the whole answer follows a grammar.
    pub is_constrained: bool,
}

pub struct Clock {
    queued: Instant,
    pub started: Option<Instant>,
    first_token: Option<Instant>,
}

#[derive(Default)]
pub struct Unsent {
    parts: Vec<kiln_text::Event>,
    tokens: Vec<u32>,
    /// How many of the tokens have become `parts`.
    parsed: usize,
    logprobs: Vec<Probabilities>,
}

impl Clock {
    pub fn start() -> Self {
        Self {
            queued: Instant::now(),
            started: None,
            first_token: None,
        }
    }

    fn timings(&self) -> Timings {
        let now = Instant::now();
        let (started, first) = (self.started.unwrap_or(now), self.first_token.unwrap_or(now));
        Timings {
            queued: started - self.queued,
            prefill: first - started,
            decode: now - first,
        }
    }
}

impl Job {
    /// The position that seeds the sampling of the next token. It keeps counting when the context
    /// shifts.
    pub fn position(&self) -> usize {
        self.tokens.len() + self.usage.dropped
    }

    /// How many more tokens can be sampled before a limit or a shift.
    pub fn room(&self) -> usize {
        let in_context = (self.rules.context + 1).saturating_sub(self.tokens.len());
        in_context.min(self.rules.max_tokens - self.usage.generated)
    }

    /// Shifts the context if it is full, and returns how many tokens kept their positions.
    pub fn shift(&mut self) -> Option<usize> {
        let is_full = self.tokens.len() > self.rules.context;
        let Shift { keep, stride } = self.rules.shift.filter(|_| is_full)?;
        self.tokens.drain(keep..keep + stride);
        self.usage.dropped += stride;
        Some(keep)
    }

    pub fn report_prefill(&self, done: usize) {
        if self.usage.generated == 0 {
            self.client.send(Event::Prefill {
                choice: self.choice,
                done,
                cached: self.usage.cached,
                total: self.usage.prompt,
            });
        }
    }

    /// Samples from row `first`, and from each next row for as long as the new tokens are those of
    /// `draft`, which that row follows. So a draft changes when a token is sampled, and never how.
    pub fn advance(
        &mut self,
        rows: &mut StepLogits,
        first: usize,
        draft: &[u32],
    ) -> Result<Option<Reason>> {
        let (len, mut end) = (self.tokens.len(), self.end());
        while end.is_none() && draft.starts_with(&self.tokens[len..]) {
            let (row, position) = (first + self.tokens.len() - len, self.position());
            let choice = rows.sample(row, &mut self.sampler, &self.tokens, position)?;
            if self.rules.tokenizer.is_end(choice.token) {
                self.usage.generated += 1;
                end = Some(Reason::EndOfTurn);
                break;
            }
            self.unsent.logprobs.extend(choice.probabilities);
            self.push(choice.token);
            if self.reply.stopped_at().is_none() {
                let room = self.room();
                for token in self.sampler.take_forced(room)? {
                    self.push(token);
                }
            }
            end = self.end();
        }
        self.clock.first_token.get_or_insert_with(Instant::now);
        Ok(end)
    }

    fn push(&mut self, token: u32) {
        if self.reply.stopped_at().is_none() {
            self.tokens.push(token);
            self.usage.generated += 1;
            self.unsent.tokens.push(token);
            // Only a stop string makes the next step depend on the text. Otherwise parsing can
            // wait.
            if self.reply.has_stops() {
                self.parse();
            }
        }
    }

    fn parse(&mut self) {
        let Unsent {
            parts,
            tokens,
            parsed,
            ..
        } = &mut self.unsent;
        parts.extend(
            tokens[std::mem::replace(parsed, tokens.len())..]
                .iter()
                .flat_map(|&token| self.reply.push(token)),
        );
    }

    fn end(&self) -> Option<Reason> {
        if let Some(stop) = self.reply.stopped_at() {
            Some(Reason::StopString(stop.into()))
        } else if self.sampler.is_finished() {
            Some(Reason::EndOfTurn)
        } else if self.usage.generated >= self.rules.max_tokens {
            Some(Reason::Limit)
        } else if self.tokens.len() > self.rules.context && self.rules.shift.is_none() {
            Some(Reason::ContextFull)
        } else {
            None
        }
    }

    /// Parses what has been sampled, and sends it to the caller.
    pub fn deliver(&mut self) {
        self.parse();
        let Unsent {
            parts,
            tokens,
            logprobs,
            ..
        } = std::mem::take(&mut self.unsent);
        if !(parts.is_empty() && tokens.is_empty()) {
            self.client.send(Event::Output {
                choice: self.choice,
                parts,
                tokens,
                logprobs,
            });
        }
    }

    pub fn finish(mut self, reason: Reason) {
        self.deliver();
        self.unsent.parts = self.reply.finish();
        self.deliver();
        let is_stopped = matches!(reason, Reason::StopString(_));
        let has_called = self.reply.calls() > 0 && (is_stopped || reason == Reason::EndOfTurn);
        let finish = Finish {
            reason: if has_called {
                Reason::ToolCalls
            } else {
                reason
            },
            conforms: self.sampler.is_complete() && !(is_stopped && self.rules.is_constrained),
            usage: self.usage,
            timings: self.clock.timings(),
        };
        // The queue slot is freed first, so that a caller that hears of the end can submit another
        // request at once.
        drop(self.slot);
        let choice = self.choice;
        self.client.send(Event::Finished { choice, finish });
    }

    pub fn fail(mut self, error: Error) {
        self.deliver();
        drop(self.slot);
        self.client.send(Event::Failed(error));
    }
}
