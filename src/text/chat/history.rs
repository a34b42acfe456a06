//! Adapts a conversation to the message format that one template expects.

use std::borrow::Cow;
use std::collections::{HashMap, VecDeque};

use kiln_base::{Error, Result, quoted};
use serde_json::{Value, json};

use super::caps::TemplateCaps;
use super::mends::{Mend, Mends, MessageMend};
use super::message::{Message, Tool, ToolCall, usual_role};
use super::parser::ID_LENGTH;
use super::pattern::{is_placeholder, written};
use super::turns::{can_join, is_system, join, rearranged};
use super::writer::write_calls;
use crate::template::{Bookmark, ControlEscaper, dumps, separator};

/// How far before a call's name the marker that begins the call is sought.
const MAX_MARKER_BYTES: usize = 512;

/// Only these roles reach a template, because templates build control tokens out of a role's name.
const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

/// Gives each role its usual name, and refuses an unknown one.
pub fn with_known_roles(messages: &[Message]) -> Result<Cow<'_, [Message]>> {
    let mut renamed = Cow::Borrowed(messages);
    for (index, message) in messages.iter().enumerate() {
        let role = usual_role(&message.role);
        if !ROLES.contains(&role) {
            let (role, known) = (quoted(role), ROLES.join(", "));
            return Err(Error::Input(format!(
                "the role {role} is not known; use one of: {known}"
            )));
        } else if role != message.role {
            renamed.to_mut()[index].role = role.into();
        }
    }
    Ok(renamed)
}

pub struct MessageAdapter<'a> {
    pub caps: &'a TemplateCaps,
    pub mends: &'a Mends,
    /// The template's source.
    pub source: &'a str,
    pub escaper: ControlEscaper<'a>,
}

/// A conversation as its template gets it. All text that came from the user has its control tokens
/// escaped.
#[derive(PartialEq)]
pub struct Adapted {
    pub turns: Vec<Value>,
    pub tools: Value,
    /// Whether the tools are described in a turn.
    pub has_offer: bool,
    /// The texts that the template would drop from beside calls. The name of each one's first call
    /// has a bookmark with its index.
    pub detached: Vec<String>,
}

struct Entry {
    message: Message,
    mend: Option<MessageMend>,
}

impl MessageAdapter<'_> {
    /// `offer_end` is added to the description of the tools, if Kiln writes one.
    pub fn adapt(&self, messages: &[Message], tools: &[Tool], offer_end: &str) -> Adapted {
        let mut entries = self.entries(messages);
        if !self.caps.parallel_calls {
            entries = one_call_a_turn(entries);
        }
        let (mut turns, mut detached) = (Vec::<Value>::new(), Vec::new());
        let mut follows_result = false;
        for entry in entries {
            let is_late = turns.last().is_some_and(|last| !is_system(last));
            let is_result = entry.message.role == "tool";
            for turn in self.turns(entry, is_late, &mut detached) {
                // A tool result that was rewritten as a user message is joined with its neighbours.
                match turns.last_mut() {
                    Some(last) if follows_result && can_join(last, &turn) => join(last, &turn),
                    _ => turns.push(turn),
                }
            }
            follows_result = is_result;
        }
        let are_native = self.caps.tools && !self.mends.has(Mend::ToolsAsText);
        let has_offer = !tools.is_empty() && !are_native;
        if has_offer {
            let offer = json!({"role": "system", "content": self.offer(tools) + offer_end});
            match turns.first_mut().filter(|first| is_system(first)) {
                Some(first) => join(first, &offer),
                None => turns.insert(0, offer),
            }
        }
        Adapted {
            turns: rearranged(turns, self.mends, self.caps.system),
            tools: match are_native && !tools.is_empty() {
                true => self.escaper.json(&json!(tools)),
                false => Value::Null,
            },
            has_offer,
            detached,
        }
    }

    /// Puts each detached text before its calls in `prompt`, where the model wrote it.
    pub fn attach(&self, prompt: String, detached: &[String]) -> String {
        let Some(start) = self
            .caps
            .format
            .first
            .first()
            .filter(|_| !detached.is_empty())
        else {
            return prompt;
        };
        let mut pieces = start.split(|it: char| it.is_whitespace() || is_placeholder(it));
        let opener = pieces.find(|piece| !piece.is_empty()).unwrap_or_default();
        let turn = &self.caps.turn;
        let (open, close) = match (turn.answer.first(), turn.pause.first()) {
            (Some(open), Some(close)) => (written(open, 0, ""), written(close, 0, "")),
            _ => (String::new(), "\n".into()),
        };
        let (prompt, bookmarks) = Bookmark::Text.take_from(&prompt);
        let mut texts = Vec::from_iter(detached.iter().map(Some));
        let (mut whole, mut done) = (String::new(), 0);
        for (index, at) in bookmarks {
            let text = texts.get_mut(index).and_then(Option::take);
            let found = text.and_then(|_| prompt[done..at].rfind(opener));
            let found = found.filter(|found| at - done - found <= MAX_MARKER_BYTES);
            if let Some((text, found)) = text.zip(found) {
                whole.extend([&prompt[done..done + found], &open, text, &close]);
                done += found;
            }
            whole += &prompt[done..at];
            done = at;
        }
        whole + &prompt[done..]
    }

    /// Gives every call an id, every result the id and the name of its call, and every message its
    /// mend.
    fn entries(&self, messages: &[Message]) -> Vec<Entry> {
        let needs_short_ids = self.source.contains("[TOOL_CALLS]");
        let (mut unanswered, mut count) = (VecDeque::<(String, String, String)>::new(), 0);
        let mut entries = Vec::new();
        for (index, message) in messages.iter().enumerate() {
            let (mut message, mut mend) = (message.clone(), self.mends.of_message(index));
            let mut as_text = self.mends.has(Mend::CallsAsText);
            if message.role == "tool" {
                let given = message.tool_call_id.as_ref();
                let index = unanswered.iter().position(|(id, ..)| Some(id) == given);
                let call = unanswered.remove(index.unwrap_or(0));
                as_text |= !self.caps.results;
                as_text |= call.is_none() && self.mends.has(Mend::StrayResultsAsUser);
                if let Some((_, id, name)) = call {
                    message.tool_call_id = Some(id);
                    message.name.get_or_insert(name);
                }
            } else if message.role == "assistant" {
                unanswered.clear();
            } else {
                // Templates look for calls only in the assistant's messages.
                as_text = true;
            }
            for call in &mut message.tool_calls {
                let given = call.id.clone();
                let is_short =
                    given.len() == ID_LENGTH && given.bytes().all(|b| b.is_ascii_alphanumeric());
                if given.is_empty() || needs_short_ids && !is_short {
                    call.id = format!("call{:05}", count % 100_000);
                }
                unanswered.push_back((given, call.id.clone(), call.name.clone()));
                count += 1;
            }
            if as_text {
                mend = Some(MessageMend::AsText);
            } else if !self.caps.text_beside_calls {
                mend.get_or_insert(MessageMend::DetachText);
            }
            entries.push(Entry { message, mend });
        }
        entries
    }

    fn role<'a>(&self, role: &'a str, is_late: bool) -> &'a str {
        let (caps, mends) = (self.caps, self.mends);
        let is_named = || {
            ['\'', '"']
                .iter()
                .any(|q| self.source.contains(&format!("{q}{role}{q}")))
        };
        let takes_late = caps.later_system
            && caps.system
            && !mends.has(Mend::LateSystemAsUser)
            && !mends.has(Mend::FoldSystem);
        match role {
            "system" | "developer" if is_late && !takes_late => "user",
            "developer" if mends.has(Mend::DeveloperAsSystem) || !is_named() => "system",
            _ => role,
        }
    }

    /// The turn for a message, and before it one for its text, if that has to stand alone.
    fn turns(&self, entry: Entry, is_late: bool, detached: &mut Vec<String>) -> Vec<Value> {
        let (Entry { mut message, mend }, escaper) = (entry, &self.escaper);
        let as_text = mend == Some(MessageMend::AsText);
        if message.role == "tool" && as_text {
            let result = json!({"name": message.name, "content": message.content});
            let content = dumps(&escaper.json(&json!({"tool_result": result})));
            return vec![json!({"role": "user", "content": content})];
        }
        let encoding = self
            .caps
            .calls
            .filter(|_| !as_text && !message.tool_calls.is_empty());
        let mut reasoning = message
            .reasoning_content
            .take()
            .filter(|text| !text.is_empty());
        let (mut turns, mut bookmark) = (Vec::new(), String::new());
        if encoding.is_some() && !message.content.trim().is_empty() {
            if mend == Some(MessageMend::DetachText) {
                let text = escaper.text(&std::mem::take(&mut message.content));
                if self.caps.format.first.is_empty() {
                    turns.push(json!({"role": "assistant", "content": text}));
                } else {
                    bookmark = Bookmark::Text.spelling(detached.len());
                    detached.push(text);
                }
            } else if let Some(reasoning) = reasoning.take_if(|_| self.caps.text_excludes_reasoning)
            {
                message.content = format!("{reasoning}\n\n{}", message.content);
            }
        } else if encoding.is_some() && (self.caps.text_excludes_reasoning || mend.is_some()) {
            message.content.clear();
        }

        let role = self.role(&message.role, is_late);
        let mut turn = json!({"role": role, "content": self.content(&message)});
        let extras = [
            (self.caps.reasoning_key, &reasoning),
            ("tool_call_id", &message.tool_call_id),
            ("name", &message.name),
        ];
        for (key, text) in extras {
            if let Some(text) = text {
                turn[key] = escaper.text(text).into();
            }
        }
        let arguments = |call: &ToolCall| escaper.json(&call.parsed_arguments().into());
        if let Some(encoding) = encoding {
            let call = |call: &ToolCall| {
                let arguments = match arguments(call) {
                    object if encoding.text_arguments => dumps(&object).into(),
                    object => object,
                };
                let name = escaper.text(&call.name) + &std::mem::take(&mut bookmark);
                let function = json!({"name": name, "arguments": arguments});
                json!({"id": escaper.text(&call.id), "type": "function", "function": function})
            };
            turn["tool_calls"] = message.tool_calls.iter().map(call).collect();
            if encoding.null_content {
                turn["content"] = Value::Null;
            }
        } else if !message.tool_calls.is_empty() {
            let calls = message.tool_calls.iter();
            let calls = Vec::from_iter(calls.map(|it| (escaper.text(&it.name), arguments(it))));
            join(
                &mut turn,
                &json!({"content": write_calls(&self.caps.format, &calls)}),
            );
        }
        turns.push(turn);
        turns
    }

    fn content(&self, message: &Message) -> String {
        let (mut text, close) = (self.escaper.text(&message.content), &self.caps.turn.close);
        // Templates take all before a closing tag for reasoning, and drop it from earlier turns.
        if message.role == "assistant" && self.caps.turn.can_reason() {
            let (reasoning, answer) = text.split_at(self.reasoning_length(&text));
            let cut = close.chars().next().map_or(0, char::len_utf8);
            let hidden = [&close[..cut], &separator(), &close[cut..]].concat();
            text = reasoning.to_owned() + &answer.replace(close, &hidden);
        }
        if self.mends.has(Mend::MarkEnds) && !text.trim().is_empty() {
            text += &separator();
        }
        text
    }

    /// How much of an assistant's text is plainly reasoning, with its tags.
    fn reasoning_length(&self, text: &str) -> usize {
        let turn = &self.caps.turn;
        let Some((before, after)) = text.split_once(&turn.close) else {
            return 0;
        };
        let is_opened = !turn.open.is_empty() && before.trim_start().starts_with(turn.open.trim());
        // If the prompt opens the reasoning, a reply that keeps its tags has only the closing one.
        let is_raw_reply = self.caps.opens_reasoning
            && !after.trim().is_empty()
            && !before.ends_with([' ', '`', '"', '\'', '(']);
        match is_opened || is_raw_reply || before.trim().is_empty() {
            true => text.len() - after.len(),
            false => 0,
        }
    }

    fn offer(&self, tools: &[Tool]) -> String {
        let line = |tool| dumps(&self.escaper.json(&json!(tool)["function"]));
        let example = [("NAME".into(), json!({"PARAMETER": "VALUE"}))];
        // The value stands for one of any type, so it has no quotes.
        let example = write_calls(&self.caps.format, &example).replace("\"VALUE\"", "VALUE");
        format!(
            "You can call these functions:\n{}\n\nTo call one, write this and end your turn:\n\
             {example}\nIts result will come in the next message. If you need no function, just \
             answer.",
            Vec::from_iter(tools.iter().map(line)).join("\n"),
        )
    }
}

/// Makes a turn of each call, followed by its result.
fn one_call_a_turn(entries: Vec<Entry>) -> Vec<Entry> {
    let (mut turns, mut entries) = (Vec::new(), entries.into_iter().peekable());
    while let Some(mut entry) = entries.next() {
        if entry.message.tool_calls.len() < 2 {
            turns.push(entry);
            continue;
        }
        let mut results = Vec::from_iter(std::iter::from_fn(|| {
            entries
                .next_if(|next| next.message.role == "tool")
                .map(Some)
        }));
        let ids = results.iter().flatten();
        let ids = ids.map(|result| result.message.tool_call_id.clone());
        let places: HashMap<_, _> = ids.zip(0..).collect();
        for call in std::mem::take(&mut entry.message.tool_calls) {
            let result = places
                .get(&Some(call.id.clone()))
                .and_then(|&at: &usize| results[at].take());
            entry.message.tool_calls.push(call);
            turns.push(Entry {
                message: std::mem::replace(&mut entry.message, Message::new("assistant", "")),
                mend: entry.mend,
            });
            turns.extend(result);
        }
        turns.extend(results.into_iter().flatten());
    }
    turns
}
