//! Gives a conversation to a Go template as Ollama does: every message as it came.

use std::collections::HashMap;

use serde_json::json;

use super::formats::THINK;
use super::history::Adapted;
use super::message::{Message, Tool, ToolCall};
use crate::template::ControlEscaper;

/// With `drops_old_reasoning`, answers from before the user's last message lose any reasoning that
/// a client has left in their text.
pub fn adapt(
    messages: &[Message],
    tools: &[Tool],
    drops_old_reasoning: bool,
    escaper: ControlEscaper,
) -> Adapted {
    let calls = messages.iter().flat_map(|message| &message.tool_calls);
    let names: HashMap<_, _> = calls.map(|call| (&call.id, &call.name)).collect();
    let last_question = messages.iter().rposition(|it| it.role == "user");
    let text = |text: Option<&String>| text.map(|text| escaper.text(text));
    let call = |call: &ToolCall| {
        let arguments = escaper.json(&call.parsed_arguments().into());
        let function = json!({"name": escaper.text(&call.name), "arguments": arguments});
        json!({"id": escaper.text(&call.id), "function": function})
    };
    let turn = |(index, message): (usize, &Message)| {
        let is_old = message.role == "assistant" && Some(index) < last_question;
        let called = || names.get(message.tool_call_id.as_ref()?).copied();
        let mut turn = json!({
            "role": if message.is_instruction() { "system" } else { &message.role },
            "content": escaper.text(match is_old && drops_old_reasoning {
                true => answer(&message.content),
                false => &message.content,
            }),
            "reasoning_content": text(message.reasoning_content.as_ref()),
            "name": text(message.name.as_ref().or_else(called)),
            "tool_call_id": text(message.tool_call_id.as_ref()),
        });
        if !message.tool_calls.is_empty() {
            turn["tool_calls"] = message.tool_calls.iter().map(call).collect();
        }
        turn
    };
    let tool = |tool: &Tool| {
        json!({"function": {
            "name": escaper.text(&tool.name),
            "description": text(tool.description.as_ref()),
            "parameters": tool.parameters.as_ref().map(|schema| escaper.json(schema)),
        }})
    };
    Adapted {
        turns: messages.iter().enumerate().map(turn).collect(),
        tools: tools.iter().map(tool).collect(),
        has_offer: false,
        detached: Vec::new(),
    }
}

fn answer(text: &str) -> &str {
    let reasoning = text.trim_start().strip_prefix(THINK.0);
    let rest = reasoning.and_then(|it| it.split_once(THINK.1));
    rest.map_or(text, |(_, answer)| answer.trim_start())
}
