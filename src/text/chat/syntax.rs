//! The markers that one reply may hold, in terms of the model's vocabulary.

use serde_json::Value;

use super::formats::{Arguments, ReasoningFormat, ToolCallFormat};
use super::message::Tool;
use super::pattern::{Marker, PartialMatch, Pattern, ReplyInput};
use crate::Tokenizer;

/// What a reply begins with, which follows from how its prompt ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplyStart {
    /// The reply begins with reasoning, an answer or a call.
    Any,
    /// The reply continues reasoning that the prompt opened.
    Reasoning,
    /// The prompt closed the reasoning, so the reply begins with an answer or a call.
    Answer,
    /// The reply continues an answer that the prompt began.
    Text,
}

/// The markers that a reply may hold. A marker that the model lacks has no patterns.
#[derive(Default)]
pub struct Syntax {
    pub open: Marker,
    pub close: Marker,
    pub answer: Marker,
    pub pause: Marker,
    pub calls: Option<Calls>,
}

impl Syntax {
    pub fn new(
        style: Option<&ReasoningFormat>,
        calls: Option<Calls>,
        tokenizer: &Tokenizer,
    ) -> Self {
        let marked = style.map(|style| Self {
            open: Marker::spaced(&[style.open], tokenizer),
            close: Marker::spaced(&[style.close], tokenizer),
            answer: Marker::spaced(style.answer, tokenizer),
            pause: Marker::new(style.pause, tokenizer),
            calls: None,
        });
        Self {
            calls,
            ..marked.unwrap_or_default()
        }
    }
}

/// A [`ToolCallFormat`], and the tools that may be called.
pub struct Calls {
    pub first: Marker,
    pub leading: Marker,
    pub after_name: Marker,
    pub arguments: Notation,
    pub after_arguments: Marker,
    pub next: Marker,
    pub close: Marker,
    pub tools: Vec<CallableTool>,
}

pub enum Notation {
    Json,
    Tagged(Tags),
    Quoted(Pattern),
}

pub struct Tags {
    pub key: Pattern,
    pub text: Marker,
    pub json: Marker,
    pub end: Marker,
}

pub struct CallableTool {
    pub name: String,
    pub pattern: Pattern,
    pub schema: Value,
}

pub fn is_in_name(letter: char) -> bool {
    letter.is_alphanumeric() || "_-.:/".contains(letter)
}

impl Calls {
    pub fn new(format: &ToolCallFormat, tools: &[&Tool], tokenizer: &Tokenizer) -> Self {
        let marker = |sources| Marker::new(sources, tokenizer);
        let callable = |tool: &&Tool| CallableTool {
            name: tool.name.clone(),
            pattern: Pattern::literal(&tool.name),
            schema: tool.schema(),
        };
        Self {
            first: Marker::spaced(format.first, tokenizer),
            leading: Marker::spaced(format.leading, tokenizer),
            after_name: marker(format.after_name),
            arguments: match format.arguments {
                Arguments::Json => Notation::Json,
                Arguments::Quoted(quote) => Notation::Quoted(Pattern::new(quote, tokenizer)),
                Arguments::Tagged {
                    key,
                    text,
                    json,
                    end,
                } => Notation::Tagged(Tags {
                    key: Pattern::new(key, tokenizer),
                    text: marker(text),
                    json: marker(json),
                    end: marker(end),
                }),
            },
            after_arguments: marker(format.after_arguments),
            next: marker(format.next),
            close: marker(format.close),
            tools: tools.iter().map(callable).collect(),
        }
    }

    /// Matches `start`, a tool's name and the marker after the name. Returns their total length and
    /// the tool's index.
    pub fn head(&self, start: &Marker, input: ReplyInput) -> PartialMatch<(usize, usize)> {
        let Some(before) = start.at(input)? else {
            return Ok(None);
        };
        for (index, tool) in self.tools.iter().enumerate() {
            if let Some(name) = tool.pattern.at(input.after(before))?
                && let rest = input.after(before + name)
                && let Some(after_name) = self.after_name.at(rest)?
                && (after_name > 0 || !rest.char_at(0)?.is_some_and(is_in_name))
            {
                return Ok(Some((before + name + after_name, index)));
            }
        }
        Ok(None)
    }
}
