//! What chat and text completions share: the envelope, the usage and the course of a stream.

use kiln_engine::{Event, Finish, Reason};
use kiln_text::sample::Probabilities;
use serde_json::{Value, json};

use crate::generation::{Completion, Generation};
use crate::http::{self, Answer, ApiError, Body, Dialect};
use crate::stream::{self, Encoder, Frames};
use crate::timings::{self, Reports};
use crate::{new_id, unix_time};

/// The fields of a choice, apart from its index and its finish reason.
pub trait Choices: Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;

    fn whole(&mut self, index: usize, completion: &Completion) -> Value;
    fn first(&mut self, index: usize) -> Option<Value>;
    fn piece(&mut self, index: usize, piece: Piece) -> Value;
}

#[derive(Default)]
pub struct Piece<'a> {
    pub parts: &'a [kiln_text::Event],
    pub tokens: &'a [u32],
    pub logprobs: &'a [Probabilities],
}

/// Read before any work starts, so that a wrong one costs none.
pub struct Options {
    stream: bool,
    include_usage: bool,
    reports: Reports,
    /// The choices of each prompt, which pay for it once.
    per_prompt: usize,
}

impl Options {
    pub fn new(body: &Body, per_prompt: usize) -> Answer<Self> {
        Ok(Self {
            stream: body.flag("stream")?,
            include_usage: body.flag("stream_options.include_usage")?,
            reports: Reports::new(body)?,
            per_prompt,
        })
    }
}

struct Chunks<C> {
    choices: C,
    count: usize,
    options: Options,
    head: Value,
    usage: Usage,
    timings: Value,
}

#[derive(Default)]
struct Usage {
    prompt: usize,
    cached: usize,
    generated: usize,
}

pub async fn respond<C: Choices>(
    mut generation: Generation,
    options: Options,
    choices: C,
) -> Answer {
    let head = json!({
        "id": new_id(C::ID_PREFIX),
        "object": if options.stream { C::CHUNK_OBJECT } else { C::OBJECT },
        "created": unix_time(),
        "model": generation.model.name(),
        "system_fingerprint": concat!("kiln-", env!("CARGO_PKG_VERSION")),
    });
    let (count, usage, timings) = (generation.choices(), Usage::default(), Value::Null);
    let mut chunks = Chunks {
        choices,
        count,
        options,
        head,
        usage,
        timings,
    };
    if chunks.options.stream {
        return Ok(stream::respond(generation, chunks));
    }
    let mut all = Vec::new();
    for (index, completion) in generation.complete().await?.iter().enumerate() {
        chunks.count_in(index, &completion.finish);
        all.push(choice(
            index,
            chunks.choices.whole(index, completion),
            Some(&completion.finish),
        ));
    }
    Ok(http::json(chunks.with_usage(all)))
}

impl<C: Choices> Chunks<C> {
    fn count_in(&mut self, index: usize, finish: &Finish) {
        if index.is_multiple_of(self.options.per_prompt) {
            self.usage.prompt += finish.usage.prompt;
            self.usage.cached += finish.usage.cached;
        }
        self.usage.generated += finish.usage.generated;
        self.timings = timings::to_json(&finish.usage, &finish.timings);
    }

    fn envelope(&self, choices: Vec<Value>) -> Value {
        let mut envelope = self.head.clone();
        envelope["choices"] = choices.into();
        envelope
    }

    fn with_usage(&self, choices: Vec<Value>) -> Value {
        let Usage {
            prompt,
            cached,
            generated,
        } = self.usage;
        let mut envelope = self.envelope(choices);
        envelope["usage"] = json!({
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": { "cached_tokens": cached },
        });
        envelope["timings"] = self.timings.clone();
        envelope
    }
}

impl<C: Choices> Encoder for Chunks<C> {
    fn start(&mut self, out: &mut Frames) {
        for index in 0..self.count {
            if let Some(fields) = self.choices.first(index) {
                out.data(self.envelope(vec![choice(index, fields, None)]));
            }
        }
    }

    fn event(&mut self, event: Event, out: &mut Frames) {
        let report = self.options.reports.follow(&event);
        let (index, piece, finish) = match &event {
            Event::Prefill { choice, .. } if report.is_some() => (*choice, Piece::default(), None),
            Event::Output {
                parts, logprobs, ..
            } if parts.is_empty() && logprobs.is_empty() => return,
            Event::Output {
                choice,
                parts,
                tokens,
                logprobs,
            } => (
                *choice,
                Piece {
                    parts,
                    tokens,
                    logprobs,
                },
                None,
            ),
            Event::Finished { choice, finish } => (*choice, Piece::default(), Some(finish)),
            _ => return,
        };
        let fields = self.choices.piece(index, piece);
        let mut chunk = self.envelope(vec![choice(index, fields, finish)]);
        if let Some((name, report)) = report {
            chunk[name] = report;
        }
        if let Some(finish) = finish {
            self.count_in(index, finish);
            chunk["timings"] = self.timings.clone();
        }
        out.data(chunk);
    }

    fn end(&mut self, out: &mut Frames) {
        if self.options.include_usage {
            out.data(self.with_usage(Vec::new()));
        }
        out.data("[DONE]");
    }

    fn fail(&mut self, error: ApiError, out: &mut Frames) {
        out.data(error.to_json(Dialect::OpenAi));
    }
}

fn choice(index: usize, mut fields: Value, finish: Option<&Finish>) -> Value {
    let reason = finish.map(|finish| match finish.reason {
        Reason::ToolCalls => "tool_calls",
        Reason::Limit | Reason::ContextFull | Reason::Cancelled => "length",
        Reason::EndOfTurn | Reason::StopString(_) => "stop",
    });
    (fields["index"], fields["finish_reason"]) = (index.into(), reason.into());
    fields
}
