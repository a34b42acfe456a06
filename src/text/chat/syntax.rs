//! The markers that one reply may hold, in terms of the model's vocabulary.

use serde_json::Value;

use super::formats::{Arguments, Format, Style};
use super::message::Tool;
use super::pattern::{Input, Marker, Pattern, Scan};
use crate::Tokenizer;

/// What a reply begins with, which follows from how its prompt ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opening {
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
    pub fn new(style: Option<&Style>, calls: Option<Calls>, tokenizer: &Tokenizer) -> Self {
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

/// A [`Format`], and the tools that may be called.
pub struct Calls {
    pub first: Marker,
    pub leading: Marker,
    pub neck: Marker,
    pub arguments: Notation,
    pub tail: Marker,
    pub next: Marker,
    pub close: Marker,
    pub tools: Vec<Callee>,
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

pub struct Callee {
    pub name: String,
    pub pattern: Pattern,
    pub schema: Value,
}

pub fn is_in_name(letter: char) -> bool {
    letter.is_alphanumeric() || "_-.:/".contains(letter)
}

impl Calls {
    pub fn new(format: &Format, tools: &[&Tool], tokenizer: &Tokenizer) -> Self {
        let marker = |sources| Marker::new(sources, tokenizer);
        let callee = |tool: &&Tool| Callee {
            name: tool.name.clone(),
            pattern: Pattern::literal(&tool.name),
            schema: tool.schema(),
        };
        Self {
            first: Marker::spaced(format.first, tokenizer),
            leading: Marker::spaced(format.leading, tokenizer),
            neck: marker(format.neck),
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
            tail: marker(format.tail),
            next: marker(format.next),
            close: marker(format.close),
            tools: tools.iter().map(callee).collect(),
        }
    }

    /// Matches `start`, a tool's name and the marker after the name. Returns their total length and
    /// the tool's index.
    pub fn head(&self, start: &Marker, input: Input) -> Scan<(usize, usize)> {
        let Some(before) = start.at(input)? else {
            return Ok(None);
        };
        for (index, tool) in self.tools.iter().enumerate() {
            if let Some(name) = tool.pattern.at(input.after(before))?
                && let rest = input.after(before + name)
                && let Some(neck) = self.neck.at(rest)?
                && (neck > 0 || !rest.letter(0)?.is_some_and(is_in_name))
            {
                return Ok(Some((before + name + neck, index)));
            }
        }
        Ok(None)
    }
}
