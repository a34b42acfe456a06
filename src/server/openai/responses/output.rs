//! The response object, and the events that tell a client of each change to it.

use std::sync::Arc;

use kiln_engine::{Event, Finish, Reason};
use kiln_text::Tokenizer;
use serde_json::{Value, json};

use super::input::DeclaredTools;
use super::store::PendingRecord;
use crate::blocks::{BlockEvent, BlockSplitter, ContentBlock, ContentKind};
use crate::generation::Generation;
use crate::http::{ApiError, Dialect, JsonBody};
use crate::stream::{Frames, StreamEncoder};
use crate::timings::{self, StreamReports};
use crate::{logprobs, new_id, unix_time};

type EmitEvent<'a> = &'a mut dyn FnMut(Value);

pub struct ResponseBuilder {
    pub object: Value,
    blocks: BlockSplitter,
    items: OutputItems,
    tokenizer: Arc<Tokenizer>,
    reasoning_tokens: usize,
    /// The next event's sequence number.
    sequence_number: usize,
    to_store: Option<PendingRecord>,
    reports: StreamReports,
}

/// Turns content blocks into output items.
struct OutputItems {
    tools: DeclaredTools,
    done: Vec<Value>,
    /// The id of the open item.
    id: String,
    /// The log-probabilities of the open item's text so far.
    logprobs: Vec<Value>,
    /// The log-probabilities of the tokens whose text has yet to come.
    pending_logprobs: Vec<Value>,
    /// The status that an item gets when it closes.
    status: &'static str,
}

impl ResponseBuilder {
    pub fn new(
        body: &JsonBody,
        generation: &Generation,
        tools: DeclaredTools,
        to_store: Option<PendingRecord>,
        reports: StreamReports,
    ) -> Self {
        let mut object = json!({
            "id": new_id("resp_"),
            "object": "response",
            "created_at": unix_time(),
            "model": generation.model.name(),
            "status": "in_progress",
            "output": [],
            "error": null,
            "incomplete_details": null,
            "usage": null,
            "store": to_store.is_some(),
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": true,
        });
        let echoed = "tools tool_choice parallel_tool_calls instructions metadata temperature \
                      top_p max_output_tokens text reasoning truncation previous_response_id";
        for name in echoed
            .split_whitespace()
            .filter(|name| !body.at(name).is_null())
        {
            object[name] = body.at(name).clone();
        }
        Self {
            object,
            blocks: BlockSplitter::default(),
            items: OutputItems {
                tools,
                done: Vec::new(),
                id: String::new(),
                logprobs: Vec::new(),
                pending_logprobs: Vec::new(),
                status: "completed",
            },
            tokenizer: generation.tokenizer(),
            reasoning_tokens: 0,
            sequence_number: 0,
            to_store,
            reports,
        }
    }

    pub fn absorb(&mut self, event: Event, emit: EmitEvent) {
        match event {
            Event::Output {
                parts,
                tokens,
                logprobs,
                ..
            } => {
                (self.items.pending_logprobs).extend(logprobs::entries(
                    &self.tokenizer,
                    &tokens,
                    &logprobs,
                ));
                for part in parts {
                    self.blocks
                        .push(part, |block, change| self.items.change(block, change, emit));
                }
                if self.blocks.is_reasoning() {
                    self.reasoning_tokens += tokens.len();
                }
            }
            Event::Finished { finish, .. } => self.finish(&finish, emit),
            _ => {}
        }
    }

    fn finish(&mut self, finish: &Finish, emit: EmitEvent) {
        if matches!(finish.reason, Reason::Limit | Reason::ContextFull) {
            self.items.status = "incomplete";
            self.object["incomplete_details"] = json!({ "reason": "max_output_tokens" });
        }
        self.blocks
            .close(|block, change| self.items.change(block, change, emit));
        let (usage, status) = (finish.usage, self.items.status);
        self.object["status"] = status.into();
        self.object["output"] = std::mem::take(&mut self.items.done).into();
        self.object["usage"] = json!({
            "input_tokens": usage.prompt,
            "input_tokens_details": { "cached_tokens": usage.cached, "cache_write_tokens": 0 },
            "output_tokens": usage.generated,
            "output_tokens_details": { "reasoning_tokens": self.reasoning_tokens },
            "total_tokens": usage.prompt + usage.generated,
        });
        if let Some(record) = self.to_store.take() {
            self.object["store"] = record.finish(&self.object).into();
        }
        let mut last = self.state(status);
        last["timings"] = timings::to_json(&usage, &finish.timings);
        emit(last);
    }

    fn state(&self, name: &str) -> Value {
        json!({ "type": format!("response.{name}"), "response": self.object })
    }

    fn send(&mut self, mut event: Value, out: &mut Frames) {
        event["sequence_number"] = self.sequence_number.into();
        self.sequence_number += 1;
        out.typed(event);
    }
}

impl OutputItems {
    fn change(&mut self, block: &ContentBlock, change: BlockEvent, emit: EmitEvent) {
        if let BlockEvent::Opened = change {
            self.logprobs.clear();
            self.id = new_id(match block.kind {
                ContentKind::Reasoning => "rs_",
                ContentKind::Text => "msg_",
                ContentKind::Call { .. } => "fc_",
            });
        }
        let mut fresh = Vec::new();
        if let BlockEvent::Delta(_) = change {
            fresh = std::mem::take(&mut self.pending_logprobs);
            self.logprobs.extend_from_slice(&fresh);
        }
        let mut send = |name: &str, mut event: Value| {
            (event["type"], event["output_index"]) =
                (format!("response.{name}").into(), block.index.into());
            if event["item"].is_null() {
                event["item_id"] = json!(self.id);
            }
            if event["item"].is_null() && !matches!(block.kind, ContentKind::Call { .. }) {
                event["content_index"] = 0.into();
            }
            emit(event);
        };
        let (text, is_custom) = (&block.text, self.is_custom(block));
        match (change, &block.kind) {
            (BlockEvent::Opened, kind) => {
                send(
                    "output_item.added",
                    json!({ "item": self.item(block, None) }),
                );
                if !matches!(kind, ContentKind::Call { .. }) {
                    send("content_part.added", json!({ "part": self.part(block) }));
                }
            }
            (BlockEvent::Delta(delta), ContentKind::Text) => send(
                "output_text.delta",
                json!({ "delta": delta, "logprobs": fresh }),
            ),
            (BlockEvent::Delta(delta), ContentKind::Reasoning) => {
                send("reasoning_text.delta", json!({ "delta": delta }))
            }
            // A custom tool's input is inside JSON, so it is sent only once that is complete.
            (BlockEvent::Delta(_), ContentKind::Call { .. }) if is_custom => {}
            (BlockEvent::Delta(delta), ContentKind::Call { .. }) => {
                send("function_call_arguments.delta", json!({ "delta": delta }))
            }
            (BlockEvent::Closed, kind) => {
                let item = self.item(block, Some(self.status));
                match kind {
                    ContentKind::Text => send(
                        "output_text.done",
                        json!({ "text": text, "logprobs": self.logprobs }),
                    ),
                    ContentKind::Reasoning => send("reasoning_text.done", json!({ "text": text })),
                    ContentKind::Call { .. } if is_custom => {
                        send(
                            "custom_tool_call_input.delta",
                            json!({ "delta": item["input"] }),
                        );
                        send(
                            "custom_tool_call_input.done",
                            json!({ "input": item["input"] }),
                        );
                    }
                    ContentKind::Call { .. } => send(
                        "function_call_arguments.done",
                        json!({ "name": item["name"], "arguments": text }),
                    ),
                }
                if !matches!(kind, ContentKind::Call { .. }) {
                    send("content_part.done", json!({ "part": self.part(block) }));
                }
                send("output_item.done", json!({ "item": item }));
                self.done.push(item);
            }
        }
    }

    fn is_custom(&self, block: &ContentBlock) -> bool {
        let ContentKind::Call { name, .. } = &block.kind else {
            return false;
        };
        self.tools.get(name).is_some_and(|tool| tool.is_custom)
    }

    fn part(&self, block: &ContentBlock) -> Value {
        match block.kind {
            ContentKind::Reasoning => json!({ "type": "reasoning_text", "text": block.text }),
            _ => json!({
                "type": "output_text",
                "text": block.text,
                "annotations": [],
                "logprobs": self.logprobs,
            }),
        }
    }

    /// Formats an item. `status` is `None` while the item is still open.
    fn item(&self, block: &ContentBlock, status: Option<&str>) -> Value {
        let content = Vec::from_iter(status.map(|_| self.part(block)));
        let mut item = match &block.kind {
            ContentKind::Reasoning => {
                json!({ "type": "reasoning", "summary": [], "content": content })
            }
            ContentKind::Text => {
                json!({ "type": "message", "role": "assistant", "content": content })
            }
            ContentKind::Call { id, .. } if self.is_custom(block) => {
                let arguments = block.arguments();
                let input = arguments["input"].as_str().unwrap_or_default();
                json!({ "type": "custom_tool_call", "call_id": id, "input": input })
            }
            ContentKind::Call { id, .. } => {
                json!({ "type": "function_call", "call_id": id, "arguments": block.text })
            }
        };
        if let ContentKind::Call { name, .. } = &block.kind {
            let declared = self.tools.get(name);
            item["name"] = json!(declared.map_or(name, |it| &it.name));
            if let Some(namespace) = declared.and_then(|it| it.namespace.as_ref()) {
                item["namespace"] = json!(namespace);
            }
        }
        (item["id"], item["status"]) = (json!(self.id), status.unwrap_or("in_progress").into());
        item
    }
}

impl StreamEncoder for ResponseBuilder {
    fn start(&mut self, out: &mut Frames) {
        self.send(self.state("created"), out);
        self.send(self.state("in_progress"), out);
    }

    fn event(&mut self, event: Event, out: &mut Frames) {
        let (mut events, reports) = (Vec::new(), self.reports.follow(&event));
        if matches!(event, Event::Prefill { .. }) && !reports.is_empty() {
            events.push(self.state("in_progress"));
        }
        self.absorb(event, &mut |event| events.push(event));
        if let Some(last) = events.last_mut() {
            reports
                .into_iter()
                .for_each(|(name, value)| last[name] = value);
        }
        events.into_iter().for_each(|event| self.send(event, out));
    }

    fn fail(&mut self, error: ApiError, out: &mut Frames) {
        let message = &error.to_json(Dialect::OpenAi)["error"]["message"];
        self.object["status"] = "failed".into();
        self.object["error"] = json!({ "code": "server_error", "message": message });
        self.send(self.state("failed"), out);
    }
}
