//! The reply's message, and the events that tell a client of each change to it.

use kiln_engine::{Event, Finish, Reason};
use serde_json::{Value, json};

use crate::blocks::{BlockEvent, BlockSplitter, ContentBlock, ContentKind};
use crate::generation::Generation;
use crate::http::{ApiError, Dialect};
use crate::new_id;
use crate::stream::{Frames, StreamEncoder};

pub struct MessageBuilder {
    pub message: Value,
    blocks: BlockSplitter,
    closed: Vec<Value>,
}

impl MessageBuilder {
    pub fn new(generation: &Generation) -> Self {
        let message = json!({
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": generation.model.name(),
            "content": [],
            "stop_reason": null,
            "stop_sequence": null,
            "usage": usage(generation.prompt_tokens(), 0, 0),
        });
        let (blocks, closed) = Default::default();
        Self {
            message,
            blocks,
            closed,
        }
    }

    pub fn absorb(&mut self, event: Event, mut emit: impl FnMut(Value)) {
        let mut on = |block: &ContentBlock, change: BlockEvent| {
            if let BlockEvent::Closed = change {
                self.closed.push(content(block));
            }
            emit(describe(block, change));
        };
        match event {
            Event::Output { parts, .. } => parts
                .into_iter()
                .for_each(|part| self.blocks.push(part, &mut on)),
            Event::Finished { finish, .. } => {
                self.blocks.close(on);
                emit(self.finish(finish));
            }
            _ => {}
        }
    }

    fn finish(&mut self, finish: Finish) -> Value {
        let (reason, sequence) = match finish.reason {
            Reason::EndOfTurn => ("end_turn", None),
            Reason::ToolCalls => ("tool_use", None),
            Reason::StopString(text) => ("stop_sequence", Some(text)),
            Reason::Limit | Reason::Cancelled => ("max_tokens", None),
            Reason::ContextFull => ("model_context_window_exceeded", None),
        };
        let message = &mut self.message;
        message["content"] = std::mem::take(&mut self.closed).into();
        (message["stop_reason"], message["stop_sequence"]) = (json!(reason), json!(sequence));
        message["usage"] = usage(
            finish.usage.prompt,
            finish.usage.cached,
            finish.usage.generated,
        );
        let delta = json!({ "stop_reason": reason, "stop_sequence": sequence });
        json!({ "type": "message_delta", "delta": delta, "usage": message["usage"] })
    }
}

/// In this API, `input_tokens` counts only the prompt tokens that were not cached.
fn usage(prompt: usize, cached: usize, generated: usize) -> Value {
    json!({
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": generated,
    })
}

fn content(block: &ContentBlock) -> Value {
    match &block.kind {
        ContentKind::Text => json!({ "type": "text", "text": block.text }),
        ContentKind::Reasoning => {
            json!({ "type": "thinking", "thinking": block.text, "signature": "" })
        }
        ContentKind::Call { id, name } => {
            json!({ "type": "tool_use", "id": id, "name": name, "input": block.arguments() })
        }
    }
}

fn describe(block: &ContentBlock, change: BlockEvent) -> Value {
    let index = block.index;
    match change {
        BlockEvent::Opened => {
            let block = content(block);
            json!({ "type": "content_block_start", "index": index, "content_block": block })
        }
        BlockEvent::Closed => json!({ "type": "content_block_stop", "index": index }),
        BlockEvent::Delta(text) => {
            let delta = match block.kind {
                ContentKind::Text => json!({ "type": "text_delta", "text": text }),
                ContentKind::Reasoning => json!({ "type": "thinking_delta", "thinking": text }),
                ContentKind::Call { .. } => {
                    json!({ "type": "input_json_delta", "partial_json": text })
                }
            };
            json!({ "type": "content_block_delta", "index": index, "delta": delta })
        }
    }
}

impl StreamEncoder for MessageBuilder {
    fn start(&mut self, out: &mut Frames) {
        out.typed(json!({ "type": "message_start", "message": self.message }));
    }

    fn event(&mut self, event: Event, out: &mut Frames) {
        self.absorb(event, |event| out.typed(event));
    }

    fn ping(&mut self, out: &mut Frames) {
        out.typed(json!({ "type": "ping" }));
    }

    fn end(&mut self, out: &mut Frames) {
        out.typed(json!({ "type": "message_stop" }));
    }

    fn fail(&mut self, error: ApiError, out: &mut Frames) {
        out.typed(error.to_json(Dialect::Anthropic));
    }
}
