//! A reply as Ollama gives it: the same object for each piece of a stream and for the whole.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kiln_engine::{Event, Finish, Reason};
use kiln_text::Tokenizer;
use serde_json::{Value, json};

use crate::blocks::{Block, Blocks, Change, Kind};
use crate::http::{self, ApiError, Dialect};
use crate::logprobs;
use crate::models::Lease;
use crate::stream::{Encoder, Frames, Framing};

#[derive(Clone, Copy)]
pub enum Shape {
    Chat,
    Generate,
}

/// What has not been sent yet.
#[derive(Default, PartialEq)]
pub struct Unsent {
    text: String,
    thinking: String,
    calls: Vec<Value>,
    logprobs: Vec<Value>,
}

impl Shape {
    pub fn line(self, model: &str, unsent: Unsent) -> Value {
        let mut said = match self {
            Self::Chat => json!({ "role": "assistant", "content": unsent.text }),
            Self::Generate => json!({ "response": unsent.text }),
        };
        if !unsent.thinking.is_empty() {
            said["thinking"] = unsent.thinking.into();
        }
        if !unsent.calls.is_empty() {
            said["tool_calls"] = unsent.calls.into();
        }
        let mut line =
            json!({ "model": model, "created_at": chrono::Utc::now().to_rfc3339(), "done": false });
        match self {
            Self::Chat => line["message"] = said,
            Self::Generate => http::merge(&mut line, said),
        }
        if !unsent.logprobs.is_empty() {
            line["logprobs"] = unsent.logprobs.into();
        }
        line
    }
}

pub struct Reply {
    shape: Shape,
    model: String,
    tokenizer: Arc<Tokenizer>,
    arrived: Instant,
    load_time: Duration,
    blocks: Blocks,
    calls: usize,
    unsent: Unsent,
    finish: Option<Finish>,
}

impl Reply {
    pub fn new(shape: Shape, model: &Lease, arrived: Instant) -> Self {
        Self {
            shape,
            model: model.name().into(),
            tokenizer: model.engine().tokenizer().clone(),
            arrived,
            load_time: arrived.elapsed(),
            blocks: Blocks::default(),
            calls: 0,
            unsent: Unsent::default(),
            finish: None,
        }
    }

    pub fn absorb(&mut self, event: Event) {
        let unsent = &mut self.unsent;
        if let Event::Output {
            tokens, logprobs, ..
        } = &event
        {
            unsent
                .logprobs
                .extend(logprobs::entries(&self.tokenizer, tokens, logprobs));
        }
        let mut on = |block: &Block, change: Change| match (&block.kind, change) {
            (Kind::Text, Change::Grew(text)) => unsent.text += text,
            (Kind::Reasoning, Change::Grew(text)) => unsent.thinking += text,
            // A call is sent whole, so one that a limit cut off is not sent at all.
            (Kind::Call { id, name }, Change::Closed) => {
                if let Ok(arguments) = serde_json::from_str::<Value>(&block.text) {
                    let function =
                        json!({ "index": self.calls, "name": name, "arguments": arguments });
                    unsent.calls.push(json!({ "id": id, "function": function }));
                    self.calls += 1;
                }
            }
            _ => {}
        };
        match event {
            Event::Output { parts, .. } => parts
                .into_iter()
                .for_each(|part| self.blocks.push(part, &mut on)),
            Event::Finished { finish, .. } => {
                self.blocks.close(on);
                self.finish = Some(finish);
            }
            _ => {}
        }
    }

    fn take_unsent(&mut self) -> Value {
        self.shape
            .line(&self.model, std::mem::take(&mut self.unsent))
    }

    /// The last line, with all that has not been sent.
    pub fn take(&mut self) -> Value {
        let mut line = self.take_unsent();
        if let Some(Finish {
            reason,
            usage,
            timings,
            ..
        }) = &self.finish
        {
            let ending = json!({
                "done": true,
                "done_reason": if matches!(reason, Reason::Limit | Reason::ContextFull) { "length" } else { "stop" },
                "total_duration": nanoseconds(self.arrived.elapsed()),
                "load_duration": nanoseconds(self.load_time),
                "prompt_eval_count": usage.prompt,
                "prompt_eval_duration": nanoseconds(timings.prefill),
                "eval_count": usage.generated,
                "eval_duration": nanoseconds(timings.decode),
            });
            http::merge(&mut line, ending);
        }
        line
    }
}

/// Never 0, since clients divide by it.
pub fn nanoseconds(time: Duration) -> u64 {
    (time.as_nanos() as u64).max(1)
}

impl Encoder for Reply {
    const FRAMING: Framing = Framing::Lines;

    fn event(&mut self, event: Event, out: &mut Frames) {
        self.absorb(event);
        if self.unsent != Unsent::default() {
            out.line(self.take_unsent());
        }
    }

    /// This format has no comments, so it is a piece with no text.
    fn ping(&mut self, out: &mut Frames) {
        out.line(self.take_unsent());
    }

    fn end(&mut self, out: &mut Frames) {
        out.line(self.take());
    }

    fn fail(&mut self, error: ApiError, out: &mut Frames) {
        out.line(error.to_json(Dialect::Ollama));
    }
}
