//! What chat and text completions share: the envelope, the usage and the sequence of chunks.

use kiln_engine::{Event, Finish, Reason};
use kiln_text::sample::Probabilities;
use serde_json::{Value, json};

use crate::completion::Completion;
use crate::timings::{self, StreamReports};
use crate::{ApiError, ApiResult, Body, Dialect};
use crate::{Frames, StreamEncoder, new_id, unix_time};

/// How an endpoint formats the fields of a choice, apart from its index and its finish reason.
pub trait ChoiceFormat: Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;

    fn full_fields(&mut self, index: usize, completion: &Completion) -> Value;
    fn first(&mut self, index: usize) -> Option<Value>;
    fn chunk_fields(&mut self, index: usize, delta: ChoiceDelta) -> Value;
}

#[derive(Default)]
pub struct ChoiceDelta<'a> {
    pub parts: &'a [kiln_text::Event],
    pub tokens: &'a [u32],
    pub logprobs: &'a [Probabilities],
    pub prompt_logprobs: &'a [Probabilities],
}

/// These are read before generation starts, so that an invalid one wastes no work.
pub struct ResponseOptions {
    stream: bool,
    include_usage: bool,
    reports: StreamReports,
    /// The number of choices for each prompt. The usage counts a prompt's tokens only once.
    per_prompt: usize,
}

impl ResponseOptions {
    pub fn new(body: &Body, per_prompt: usize) -> ApiResult<Self> {
        Ok(Self {
            stream: body.flag("stream")?,
            include_usage: body.flag("stream_options.include_usage")?,
            reports: StreamReports::new(body)?,
            per_prompt,
        })
    }
}

pub struct ChunkEncoder<C> {
    choices: C,
    count: usize,
    options: ResponseOptions,
    head: Value,
    usage: UsageTotals,
    timings: Value,
}

#[derive(Default)]
struct UsageTotals {
    prompt: usize,
    cached: usize,
    generated: usize,
}

impl<C: ChoiceFormat> ChunkEncoder<C> {
    /// `count` is the number of choices, of all the prompts.
    pub fn new(choices: C, count: usize, options: ResponseOptions, model: &str) -> Self {
        let head = json!({
            "id": new_id(C::ID_PREFIX),
            "object": if options.stream { C::CHUNK_OBJECT } else { C::OBJECT },
            "created": unix_time(),
            "model": model,
            "system_fingerprint": concat!("kiln-", env!("CARGO_PKG_VERSION")),
        });
        Self {
            choices,
            count,
            options,
            head,
            usage: UsageTotals::default(),
            timings: Value::Null,
        }
    }

    pub fn is_stream(&self) -> bool {
        self.options.stream
    }

    /// The body of a reply that is not streamed.
    pub fn whole(&mut self, completions: &[Completion]) -> Value {
        let mut all = Vec::new();
        for (index, completion) in completions.iter().enumerate() {
            self.add_usage(index, &completion.finish);
            let fields = self.choices.full_fields(index, completion);
            all.push(choice(index, fields, Some(&completion.finish)));
        }
        self.with_usage(all)
    }

    fn add_usage(&mut self, index: usize, finish: &Finish) {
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
        let UsageTotals {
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

impl<C: ChoiceFormat> StreamEncoder for ChunkEncoder<C> {
    fn start(&mut self, out: &mut Frames) {
        for index in 0..self.count {
            if let Some(fields) = self.choices.first(index) {
                out.data(self.envelope(vec![choice(index, fields, None)]));
            }
        }
    }

    fn event(&mut self, event: Event, out: &mut Frames) {
        let reports = self.options.reports.follow(&event);
        let (index, delta, finish) = match &event {
            Event::Prefill { choice, .. } if !reports.is_empty() => {
                (*choice, ChoiceDelta::default(), None)
            }
            Event::Scored { choice, logprobs } => {
                let delta = ChoiceDelta {
                    prompt_logprobs: logprobs,
                    ..ChoiceDelta::default()
                };
                (*choice, delta, None)
            }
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
                ChoiceDelta {
                    parts,
                    tokens,
                    logprobs,
                    prompt_logprobs: &[],
                },
                None,
            ),
            Event::Finished { choice, finish } => (*choice, ChoiceDelta::default(), Some(finish)),
            _ => return,
        };
        let fields = self.choices.chunk_fields(index, delta);
        let mut chunk = self.envelope(vec![choice(index, fields, finish)]);
        for (name, report) in reports {
            chunk[name] = report;
        }
        if let Some(finish) = finish {
            self.add_usage(index, finish);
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
