//! Embedding and ranking requests, whose texts share steps.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use kiln_base::{Cause, Error, Result};
use kiln_text::{EncodeOptions, PairFormat};

use super::embed::{Embedder, Passage, scale_to_unit};
use super::link::{QueueSlot, Status};
use super::worker::Order;
use super::{Engine, Refusal, Ticket};
use crate::models::Pooling;
use crate::runtime::Runtime;

pub struct EmbedRequest {
    pub inputs: Vec<EmbedInput>,
    /// Scale each embedding to a length of 1. Scores never are.
    pub normalize: bool,
    /// Cut an input that is too long, instead of refusing it.
    pub truncate: bool,
    /// Keep only the first numbers of each embedding, before it is scaled.
    pub dimensions: Option<usize>,
}

impl EmbedRequest {
    /// Bounds the size of a result.
    pub const MOST_INPUTS: usize = 16_384;
}

pub enum EmbedInput {
    Text(String),
    Tokens(Vec<u32>),
    /// For a reranker, whose row is the scores.
    Pair {
        query: String,
        document: String,
    },
}

#[derive(Debug, Default)]
pub struct Embeddings {
    pub rows: Vec<Vec<f32>>,
    pub tokens: usize,
}

/// What the inputs of a request are checked against.
#[derive(Clone, Copy)]
pub struct EmbedLimits {
    pub pooling: Pooling,
    pub longest: usize,
    pub vocabulary: usize,
    pub width: usize,
}

pub struct Task {
    slot: QueueSlot,
    cancelled: Arc<AtomicBool>,
    passages: VecDeque<Passage>,
    dimensions: usize,
    normalize: bool,
    result: Embeddings,
    done: Box<dyn FnOnce(Result<Embeddings>) + Send>,
}

pub struct EmbedQueue {
    pub embedder: Embedder,
    pub runtime: Runtime,
    pub tasks: VecDeque<Task>,
    pub status: Arc<Status>,
}

impl Engine {
    /// Tokenizes on this thread, and calls `done` on the engine's, unless the ticket is dropped.
    pub fn embed(
        &self,
        request: EmbedRequest,
        done: impl FnOnce(Result<Embeddings>) + Send + 'static,
    ) -> Result<Ticket, Refusal> {
        let limits = (self.0.embed_limits)
            .ok_or_else(|| Refusal::Unsupported(Cause::EmbeddingsOff.into()))?;
        let (count, width) = (request.inputs.len(), limits.width);
        let dimensions = request.dimensions.unwrap_or(width);
        if !(1..=width).contains(&dimensions) {
            let fault = format!("dimensions cannot be {dimensions}; use 1 to {width}");
            return Err(Refusal::invalid("dimensions", fault));
        } else if !(1..=EmbedRequest::MOST_INPUTS).contains(&count) {
            let most = EmbedRequest::MOST_INPUTS;
            let fault = format!("there are {count} inputs; give 1 to {most}");
            return Err(Refusal::invalid("input", fault));
        }
        let (mut slots, _) = self.0.status.slots(1)?;
        let passages = request
            .inputs
            .into_iter()
            .enumerate()
            .map(|(index, input)| {
                let passage = self.passage(input, limits, request.truncate)?;
                limits.check(&passage.tokens, index).map(|()| passage)
            });
        let passages = passages.collect::<Result<VecDeque<_>, _>>()?;
        let tokens = passages.iter().map(|passage| passage.tokens.len()).sum();
        let ticket = Ticket::new(tokens);
        self.order(Order::Embed(Task {
            slot: slots.remove(0),
            cancelled: ticket.cancelled.clone(),
            passages,
            dimensions,
            normalize: request.normalize && limits.pooling != Pooling::Rank,
            result: Embeddings {
                rows: Vec::new(),
                tokens,
            },
            done: Box::new(done),
        }))?;
        Ok(ticket)
    }

    fn passage(
        &self,
        input: EmbedInput,
        limits: EmbedLimits,
        truncate: bool,
    ) -> Result<Passage, Refusal> {
        let options = EncodeOptions {
            add_special: true,
            parse_special: false,
        };
        let (tokenizer, ranks) = (self.tokenizer(), limits.pooling == Pooling::Rank);
        let unsupported = |fault: &str| Err(Refusal::Unsupported(Error::Input(fault.into())));
        let encoded = match input {
            EmbedInput::Tokens(tokens) => Ok((tokens, None)),
            EmbedInput::Text(_) if ranks => {
                return unsupported("this model ranks texts against a query, and cannot embed");
            }
            EmbedInput::Text(text) => {
                (tokenizer.encode(text.as_bytes(), options)).map(|tokens| (tokens, None))
            }
            EmbedInput::Pair { query, document } if ranks => PairFormat::of(self.metadata())
                .and_then(|format| format.encode(tokenizer, &query, &document)),
            EmbedInput::Pair { .. } => {
                return unsupported("this model cannot rank; use a reranker");
            }
        };
        let (mut tokens, second_text) = encoded.map_err(Refusal::of("input"))?;
        if truncate && tokens.len() > limits.longest {
            // The last stays: it is a separator, or the one that is pooled.
            tokens.drain(limits.longest - 1..tokens.len() - 1);
        }
        Ok(Passage {
            second_text: second_text.filter(|&start| start < tokens.len()),
            tokens,
        })
    }
}

impl EmbedLimits {
    fn check(&self, tokens: &[u32], index: usize) -> Result<(), Refusal> {
        if tokens.len() > self.longest {
            return Err(Refusal::Overflow {
                prompt: tokens.len(),
                context: self.longest,
                index: Some(index),
            });
        }
        let name = format!("input {index}");
        super::check_tokens(&name, tokens, self.vocabulary).map_err(Refusal::of("input"))
    }
}

impl Task {
    fn take(&mut self, mut row: Vec<f32>) {
        row.truncate(self.dimensions);
        if self.normalize {
            scale_to_unit(&mut row);
        }
        self.result.rows.push(row);
    }

    pub fn end(self, outcome: Result<()>) {
        drop(self.slot);
        (self.done)(outcome.map(|()| self.result));
    }
}

impl EmbedQueue {
    pub fn submit(&mut self, task: Task) {
        let mut stats = self.status.stats();
        stats.requests += 1;
        stats.prompt_tokens += task.result.tokens as u64;
        self.tasks.push_back(task);
    }

    /// Runs one batch. Requests take turns, so a large one does not hold up the others.
    pub fn step(&mut self) -> Result<()> {
        let before = self.tasks.len();
        self.tasks.retain(|task| !task.cancelled.load(Relaxed));
        self.status.stats().cancelled += (before - self.tasks.len()) as u64;

        let next = self.tasks.iter().flat_map(|task| &task.passages);
        let mut left = self.embedder.fitting(self.runtime.bounds(), next).max(1);
        let (mut batch, mut counts) = (Vec::new(), Vec::new());
        for task in &mut self.tasks {
            let count = task.passages.len().min(left);
            if count == 0 {
                break;
            }
            task.slot.set_running(true);
            batch.extend(task.passages.drain(..count));
            counts.push(count);
            left -= count;
        }
        let mut rows = Vec::new();
        let outcome = self.embedder.run(&mut self.runtime, &batch, |row| {
            rows.push(row.to_vec());
            Ok(ControlFlow::Continue(()))
        });
        if outcome
            .as_ref()
            .is_err_and(|error| error.kind() == kiln_base::ErrorKind::Device)
        {
            return outcome;
        }
        self.status.stats().steps += 1;

        let mut rows = rows.into_iter();
        let served: Vec<_> = self.tasks.drain(..counts.len()).collect();
        for (mut task, count) in served.into_iter().zip(counts) {
            let is_whole = rows.len() >= count;
            rows.by_ref().take(count).for_each(|row| task.take(row));
            match &outcome {
                Err(error) if !is_whole => {
                    self.status.stats().failed += 1;
                    task.end(Err(Error::Input(error.to_string())));
                }
                _ if task.passages.is_empty() => task.end(Ok(())),
                _ => self.tasks.push_back(task),
            }
        }
        Ok(())
    }
}
