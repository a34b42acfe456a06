//! Generates text from a prompt.

mod embed;

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use embed::{Embedder, Passage};

use crate::backend::Scores;
use crate::error::Result;
use crate::runtime::{Feed, Runtime, Sequence};
use crate::sample::Sampler;
use crate::text::{Event, Reply, Tokenizer};

pub struct Request<'a> {
    pub prompt: &'a [u32],
    pub sampler: Sampler,
    pub max_tokens: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    EndOfTurn,
    Limit,
    ContextFull,
    Cancelled,
}

pub struct Outcome {
    pub stop: Stop,
    pub prefill: Work,
    /// The steps after the prompt's, which gave the first token.
    pub decode: Work,
}

#[derive(Clone, Copy, Default)]
pub struct Work {
    pub tokens: usize,
    pub time: Duration,
}

impl Work {
    pub fn tokens_per_second(&self) -> f64 {
        self.tokens as f64 / self.time.as_secs_f64().max(1e-9)
    }
}

/// Passes the text to `emit` piece by piece, each valid UTF-8, until that asks to stop.
pub fn generate(
    runtime: &mut Runtime,
    tokenizer: &Arc<Tokenizer>,
    request: &Request,
    stops: &[String],
    mut emit: impl FnMut(&str) -> ControlFlow<()>,
) -> Result<Outcome> {
    let mut sequence = runtime.begin()?;
    let mut reply = Reply::plain(tokenizer).with_stops(stops);
    let mut emit = |events: Vec<Event>| {
        events.iter().try_for_each(|event| match event {
            Event::Text(text) => emit(text),
            _ => ControlFlow::Continue(()),
        })
    };
    let take = |token| match tokenizer.is_end(token) {
        true => ControlFlow::Break(Stop::EndOfTurn),
        false if emit(reply.push(token)).is_break() || reply.stopped_at().is_some() => {
            ControlFlow::Break(Stop::Cancelled)
        }
        false => ControlFlow::Continue(()),
    };
    let outcome = sample_tokens(runtime, &mut sequence, request, take);
    runtime.end(sequence);
    let _ = emit(reply.finish());
    outcome
}

fn sample_tokens(
    runtime: &mut Runtime,
    sequence: &mut Sequence,
    request: &Request,
    mut take: impl FnMut(u32) -> ControlFlow<Stop>,
) -> Result<Outcome> {
    let context = runtime.context();
    let (mut sampler, mut history) = (request.sampler.clone(), Vec::new());
    let mut advance = |tokens: &[u32], work: &mut Work| {
        let (started, position, mut next) = (Instant::now(), sequence.len() + tokens.len(), 0);
        history.extend_from_slice(tokens);
        let feed = Feed {
            sequence,
            tokens,
            outputs: 1,
        };
        runtime.feed(feed, |logits| {
            let choice = sampler.sample(Scores::All(logits), &history, position);
            choice.map(|choice| next = choice.map_or(0, |choice| choice.token))
        })?;
        (work.tokens, work.time) = (work.tokens + tokens.len(), work.time + started.elapsed());
        Result::<u32>::Ok(next)
    };
    let (mut prefill, mut decode) = (Work::default(), Work::default());
    let mut token = advance(request.prompt, &mut prefill)?;
    let stop = loop {
        if request.max_tokens == Some(0) {
            break Stop::Limit;
        } else if let ControlFlow::Break(stop) = take(token) {
            break stop;
        } else if request.max_tokens == Some(decode.tokens + 1) {
            break Stop::Limit;
        } else if prefill.tokens + decode.tokens == context {
            break Stop::ContextFull;
        }
        token = advance(&[token], &mut decode)?;
    };
    Ok(Outcome {
        stop,
        prefill,
        decode,
    })
}
