//! Adapts a conversation to the message format that one template expects.

use std::collections::HashMap;

use kiln_base::{Error, Result, quoted};
use serde_json::{Value, json};

use super::caps::TemplateCaps;
use super::formats::ToolCallFormat;
use super::message::{Message, Tool, ToolCall};
use super::parser::ID_LENGTH;
use super::pattern::written;
use crate::template::{ControlEscaper, dumps};

/// Only these roles are accepted, because templates build control tokens out of a role's name.
const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

/// Where templates look for a message's reasoning.
const REASONING_KEYS: [&str; 5] = [
    "reasoning_content",
    "thinking",
    "reasoning",
    "thought",
    "tool_plan",
];

pub struct MessageAdapter<'a> {
    pub caps: &'a TemplateCaps,
    /// The template's source.
    pub source: &'a str,
    pub escaper: ControlEscaper<'a>,
}

impl MessageAdapter<'_> {
    /// Builds the template's `messages` variable. All text that came from the user has its control
    /// tokens escaped.
    pub fn messages(&self, messages: &[Message], tools: &[Tool]) -> Result<Vec<Value>> {
        let mut messages = messages.to_vec();
        self.link_results(&mut messages);
        if !self.caps.parallel_calls {
            messages = one_call_a_turn(messages);
        }
        let mut turns = Vec::<Value>::new();
        for (index, message) in messages.iter().enumerate() {
            let is_late = turns.last().is_some_and(|last| !is_system(last));
            let turn = self.turn(message, is_late)?;
            // A tool result that was rewritten as a user message is joined with its neighbours.
            let follows_result = index > 0 && messages[index - 1].role == "tool";
            match turns.last_mut() {
                Some(last) if follows_result && can_join(last, &turn) => join(last, &turn),
                _ => turns.push(turn),
            }
        }
        if !tools.is_empty() && !self.caps.tools {
            let offer = json!({"role": "system", "content": self.offer(tools)});
            match turns.first_mut().filter(|first| is_system(first)) {
                Some(first) => join(first, &offer),
                None => turns.insert(0, offer),
            }
        }
        Ok(if self.caps.system {
            turns
        } else {
            fold_system(turns)
        })
    }

    /// Builds the template's `tools` variable.
    pub fn tools(&self, tools: &[Tool]) -> Value {
        match self.caps.tools && !tools.is_empty() {
            true => self.escaper.json(&json!(tools)),
            false => Value::Null,
        }
    }

    /// Gives every call an id, and every result the id and the name of its call.
    fn link_results(&self, messages: &mut [Message]) {
        let needs_short_ids = self.source.contains("[TOOL_CALLS]");
        let (mut unanswered, mut count) = (Vec::<(String, ToolCall)>::new(), 0);
        for message in messages {
            if message.role == "tool" {
                let given = message.tool_call_id.as_ref();
                let index = (unanswered.iter().position(|(id, _)| Some(id) == given))
                    .or_else(|| (!unanswered.is_empty()).then_some(0));
                if let Some((_, call)) = index.map(|index| unanswered.remove(index)) {
                    message.tool_call_id = Some(call.id);
                    message.name.get_or_insert(call.name);
                }
            } else if message.role == "assistant" {
                unanswered.clear();
            }
            for call in &mut message.tool_calls {
                let (id, is_plain) = (
                    call.id.clone(),
                    call.id.bytes().all(|b| b.is_ascii_alphanumeric()),
                );
                if id.is_empty() || needs_short_ids && !(is_plain && id.len() == ID_LENGTH) {
                    call.id = format!("call{count:05}");
                }
                unanswered.push((id, call.clone()));
                count += 1;
            }
        }
    }

    fn role<'a>(&self, role: &'a str, is_late: bool) -> Result<&'a str> {
        let names = |role| {
            ['\'', '"']
                .iter()
                .any(|q| self.source.contains(&format!("{q}{role}{q}")))
        };
        match role {
            "system" | "developer" if is_late && !self.caps.later_system => Ok("user"),
            "developer" if !names(role) => Ok("system"),
            "tool" if !self.caps.results => Ok("user"),
            _ if ROLES.contains(&role) => Ok(role),
            _ => Err(Error::Input(format!(
                "the role {} is not known; use one of: {}",
                quoted(role),
                ROLES.join(", ")
            ))),
        }
    }

    fn turn(&self, message: &Message, is_late: bool) -> Result<Value> {
        let (role, escaper) = (self.role(&message.role, is_late)?, &self.escaper);
        let mut turn = json!({"role": role, "content": escaper.text(&message.content)});
        if message.role == "tool" && role != "tool" {
            let result = json!({"name": message.name, "content": message.content});
            turn["content"] = dumps(&escaper.json(&json!({"tool_result": result}))).into();
            return Ok(turn);
        }
        let reasoning = message
            .reasoning_content
            .as_ref()
            .filter(|text| !text.is_empty());
        let reasoning_key = self.reasoning_key();
        let extras = [
            (reasoning_key, reasoning),
            ("tool_call_id", message.tool_call_id.as_ref()),
            ("name", message.name.as_ref()),
        ];
        for (key, text) in extras {
            if let Some(text) = text {
                turn[key] = escaper.text(text).into();
            }
        }
        match (&message.tool_calls[..], self.caps.calls) {
            ([], _) => {}
            (calls, None) => {
                let calls = calls
                    .iter()
                    .map(|c| (escaper.text(&c.name), dumps(&self.arguments(c))));
                let text = write_calls(self.caps.format, calls);
                join(&mut turn, &json!({"content": text}));
            }
            (calls, Some(encoding)) => {
                let call = |call: &ToolCall| {
                    let arguments = match self.arguments(call) {
                        object if encoding.text_arguments => dumps(&object).into(),
                        object => object,
                    };
                    let function =
                        json!({"name": escaper.text(&call.name), "arguments": arguments});
                    json!({"id": escaper.text(&call.id), "type": "function", "function": function})
                };
                turn["tool_calls"] = calls.iter().map(call).collect();
                if encoding.null_content {
                    turn["content"] = Value::Null;
                } else if reasoning.is_some() && self.source.contains("<|channel|>") {
                    // gpt-oss renders either the content or the reasoning as the reasoning before a
                    // call, and refuses a message that has both.
                    turn["content"] = "".into();
                }
            }
        }
        Ok(turn)
    }

    fn reasoning_key(&self) -> &'static str {
        let is_read = |key: &&str| {
            let uses = [
                format!("message.{key}"),
                format!("'{key}'"),
                format!("\"{key}\""),
            ];
            uses.iter().any(|text| self.source.contains(text))
        };
        REASONING_KEYS
            .into_iter()
            .find(is_read)
            .unwrap_or(REASONING_KEYS[0])
    }

    /// Parses a call's arguments leniently. A call that was cut short also comes back as history,
    /// and must not make the conversation fail.
    fn arguments(&self, call: &ToolCall) -> Value {
        self.escaper
            .json(&match serde_json::from_str(&call.arguments) {
                Ok(Value::Object(object)) => object.into(),
                _ if call.arguments.trim().is_empty() => json!({}),
                _ => json!({"arguments": call.arguments}),
            })
    }

    fn offer(&self, tools: &[Tool]) -> String {
        let line = |tool| dumps(&self.escaper.json(&json!(tool)["function"]));
        let example = ("NAME".into(), r#"{"PARAMETER": VALUE}"#.into());
        format!(
            "You can call these functions:\n{}\n\nTo call one, write this and end your turn:\n{}\n\
             Its result will come in the next message. If you need no function, just answer.",
            Vec::from_iter(tools.iter().map(line)).join("\n"),
            write_calls(self.caps.format, [example].into_iter()),
        )
    }
}

/// Writes calls in `format`, given each call's name and its arguments as JSON.
fn write_calls(format: &ToolCallFormat, calls: impl Iterator<Item = (String, String)>) -> String {
    let first = if format.first.is_empty() {
        format.leading
    } else {
        format.first
    };
    let mut text = String::new();
    for (index, (name, arguments)) in calls.enumerate() {
        let start = if index == 0 || format.next.is_empty() {
            first
        } else {
            format.next
        };
        let [start, after_name, after_arguments] =
            [start, format.after_name, format.after_arguments]
                .map(|spellings| written(spellings, index));
        text += &format!("{start}{name}{after_name}{arguments}{after_arguments}");
    }
    text + &written(format.close, 0)
}

/// Makes a turn of each call, followed by its result.
fn one_call_a_turn(messages: Vec<Message>) -> Vec<Message> {
    let (mut turns, mut messages) = (Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = messages.next() {
        if message.tool_calls.len() < 2 {
            turns.push(message);
            continue;
        }
        let mut results = Vec::from_iter(std::iter::from_fn(|| {
            messages.next_if(|next| next.role == "tool").map(Some)
        }));
        let ids = results
            .iter()
            .flatten()
            .map(|result| result.tool_call_id.clone());
        let places: HashMap<_, _> = ids.zip(0..).collect();
        for call in std::mem::take(&mut message.tool_calls) {
            let result = places
                .get(&Some(call.id.clone()))
                .and_then(|&at: &usize| results[at].take());
            message.tool_calls.push(call);
            turns.push(std::mem::replace(
                &mut message,
                Message::new("assistant", ""),
            ));
            turns.extend(result);
        }
        turns.extend(results.into_iter().flatten());
    }
    turns
}

fn is_system(turn: &Value) -> bool {
    turn["role"] == "system" || turn["role"] == "developer"
}

fn can_join(first: &Value, second: &Value) -> bool {
    let has_calls = first
        .get("tool_calls")
        .or(second.get("tool_calls"))
        .is_some();
    first["role"] == second["role"] && first["role"] != "tool" && !has_calls
}

fn join(first: &mut Value, second: &Value) {
    let addition = second["content"].as_str().unwrap_or_default();
    if let Value::String(text) = &mut first["content"] {
        if !text.is_empty() && !addition.is_empty() {
            *text += "\n\n";
        }
        *text += addition;
    }
}

/// Joins neighbouring turns of the same role, for templates that require the roles to alternate.
pub fn join_neighbours(mut turns: Vec<Value>) -> Vec<Value> {
    turns.dedup_by(|next, kept| can_join(kept, next).then(|| join(kept, next)).is_some());
    turns
}

/// Moves the text of the system messages to the head of the first user turn.
pub fn fold_system(turns: Vec<Value>) -> Vec<Value> {
    let (mut parts, mut rest): (Vec<_>, Vec<_>) = turns.into_iter().partition(is_system);
    if !parts.is_empty() {
        let first_user = rest.iter().position(|turn| turn["role"] == "user");
        parts.extend(first_user.map(|index| rest.remove(index)));
        let mut folded = json!({"role": "user", "content": ""});
        parts.iter().for_each(|part| join(&mut folded, part));
        rest.insert(first_user.unwrap_or(0), folded);
    }
    rest
}
