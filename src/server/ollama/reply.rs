//! A reply as Ollama gives it: the same object for each piece of a stream and for the whole.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kiln_engine::media::is_media;
use kiln_engine::{Event, Finish, Reason};
use kiln_text::Tokenizer;
use serde_json::{Value, json};

use crate::blocks::{BlockEvent, BlockSplitter, ContentBlock, ContentKind};
use crate::http::{self, ApiError, Dialect};
use crate::logprobs;
use crate::models::Lease;
use crate::stream::{Frames, Framing, StreamEncoder};

#[derive(Clone, Copy)]
pub enum OllamaEndpoint {
    Chat,
    Generate,
}

/// The output that has not been sent yet.
#[derive(Default, PartialEq)]
pub struct PendingOutput {
    text: String,
    thinking: String,
    calls: Vec<Value>,
    logprobs: Vec<Value>,
}

impl OllamaEndpoint {
    pub fn line(self, model: &str, pending: PendingOutput) -> Value {
        let mut content = match self {
            Self::Chat => json!({ "role": "assistant", "content": pending.text }),
            Self::Generate => json!({ "response": pending.text }),
        };
        if !pending.thinking.is_empty() {
            content["thinking"] = pending.thinking.into();
        }
        if !pending.calls.is_empty() {
            content["tool_calls"] = pending.calls.into();
        }
        let mut line =
            json!({ "model": model, "created_at": chrono::Utc::now().to_rfc3339(), "done": false });
        match self {
            Self::Chat => line["message"] = content,
            Self::Generate => http::merge(&mut line, content),
        }
        if !pending.logprobs.is_empty() {
            line["logprobs"] = pending.logprobs.into();
        }
        line
    }
}

pub struct ReplyBuilder {
    endpoint: OllamaEndpoint,
    model: String,
    tokenizer: Arc<Tokenizer>,
    arrived: Instant,
    load_time: Duration,
    blocks: BlockSplitter,
    calls: usize,
    pending: PendingOutput,
    finish: Option<Finish>,
    /// The prompt's tokens and the reply's, if the client may send them back to go on from there.
    context: Option<(Vec<u32>, Vec<u32>)>,
}

impl ReplyBuilder {
    pub fn new(endpoint: OllamaEndpoint, model: &Lease, arrived: Instant) -> Self {
        Self {
            endpoint,
            model: model.name().into(),
            tokenizer: model.engine().tokenizer().clone(),
            arrived,
            load_time: arrived.elapsed(),
            blocks: BlockSplitter::default(),
            calls: 0,
            pending: PendingOutput::default(),
            finish: None,
            context: None,
        }
    }

    /// As in Ollama, the context keeps the text of a prompt and not its pictures.
    pub fn report_context(&mut self, prompt: &[u32]) {
        let prompt = self.tokenizer.without_added_bos(prompt).iter().copied();
        self.context = Some((prompt.filter(|&it| !is_media(it)).collect(), Vec::new()));
    }

    /// The tokens of the prompt, and of the reply up to whatever ended it.
    fn take_context(&mut self, reason: &Reason) -> Option<Vec<u32>> {
        let (tokenizer, (prompt, mut reply)) = (&self.tokenizer, self.context.take()?);
        reply.pop_if(|last| tokenizer.is_end(*last));
        if let Reason::StopString(stop) = reason {
            let mut tail = Vec::new();
            let find = |tail: &[u8]| {
                tail.windows(stop.len().max(1))
                    .position(|it| it == stop.as_bytes())
            };
            let mut kept = reply.len();
            while kept > 0 && find(&tail).is_none() {
                kept -= 1;
                tail.splice(..0, tokenizer.token_bytes(reply[kept]));
            }
            if let Some(start) = find(&tail) {
                reply.truncate(kept);
                reply.extend(
                    tokenizer
                        .encode_fragment(&tail[..start])
                        .unwrap_or_default(),
                );
            }
        }
        Some([prompt, reply].concat())
    }

    pub fn absorb(&mut self, event: Event) {
        let pending = &mut self.pending;
        if let Event::Output {
            tokens, logprobs, ..
        } = &event
        {
            pending
                .logprobs
                .extend(logprobs::entries(&self.tokenizer, tokens, logprobs));
            self.context
                .iter_mut()
                .for_each(|(_, reply)| reply.extend(tokens));
        }
        let mut on = |block: &ContentBlock, change: BlockEvent| match (&block.kind, change) {
            (ContentKind::Text, BlockEvent::Delta(text)) => pending.text += text,
            (ContentKind::Reasoning, BlockEvent::Delta(text)) => pending.thinking += text,
            // A call is sent whole, so one that a limit cut off is not sent at all.
            (ContentKind::Call { id, name }, BlockEvent::Closed) => {
                if let Ok(arguments) = serde_json::from_str::<Value>(&block.text) {
                    let function =
                        json!({ "index": self.calls, "name": name, "arguments": arguments });
                    pending
                        .calls
                        .push(json!({ "id": id, "function": function }));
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

    fn take_pending(&mut self) -> Value {
        self.endpoint
            .line(&self.model, std::mem::take(&mut self.pending))
    }

    /// Builds the last line, which has the statistics and all the pending output.
    pub fn final_line(&mut self) -> Value {
        let mut line = self.take_pending();
        if let Some(Finish {
            reason,
            usage,
            timings,
            ..
        }) = self.finish.take()
        {
            let is_cut_off = matches!(reason, Reason::Limit | Reason::ContextFull);
            let ending = json!({
                "done": true,
                "done_reason": if is_cut_off { "length" } else { "stop" },
                "total_duration": nanoseconds(self.arrived.elapsed()),
                "load_duration": nanoseconds(self.load_time),
                "prompt_eval_count": usage.prompt,
                "prompt_eval_duration": nanoseconds(timings.prefill),
                "eval_count": usage.generated,
                "eval_duration": nanoseconds(timings.decode),
            });
            http::merge(&mut line, ending);
            if let Some(context) = self.take_context(&reason) {
                line["context"] = context.into();
            }
        }
        line
    }
}

/// The result is never 0, since clients divide by it.
pub fn nanoseconds(time: Duration) -> u64 {
    (time.as_nanos() as u64).max(1)
}

impl StreamEncoder for ReplyBuilder {
    const FRAMING: Framing = Framing::Ndjson;

    fn event(&mut self, event: Event, out: &mut Frames) {
        self.absorb(event);
        if self.pending != PendingOutput::default() {
            out.line(self.take_pending());
        }
    }

    /// Newline-delimited JSON has no comments, so a ping is a chunk with no text.
    fn ping(&mut self, out: &mut Frames) {
        out.line(self.take_pending());
    }

    fn end(&mut self, out: &mut Frames) {
        out.line(self.final_line());
    }

    fn fail(&mut self, error: ApiError, out: &mut Frames) {
        out.line(error.to_json(Dialect::Ollama));
    }
}
