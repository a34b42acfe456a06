//! The markers that one reply may hold, in terms of the model's vocabulary.

use std::collections::BTreeSet;
use std::slice;

use serde_json::Value;

use super::formats::{Arguments, Nested, ToolCallFormat, TurnFormat};
use super::message::Tool;
use super::pattern::{
    Atom, MAX_KEY_LEN, Marker, NeedMoreInput, PartialMatch, Pattern, ReplyInput, ReplyUnit,
};
use crate::Tokenizer;
use crate::tokenizer::TextOrToken;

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
    /// The tokens of the closing tag, as a model would write it.
    pub close_tokens: Vec<u32>,
    pub answer: Marker,
    pub pause: Marker,
    pub calls: Option<Calls>,
}

impl Syntax {
    pub fn new(turn: &TurnFormat, calls: Option<Calls>, tokenizer: &Tokenizer) -> Self {
        let tag = |tag| match turn.can_reason() {
            true => Marker::spaced(slice::from_ref(tag), tokenizer),
            false => Marker::default(),
        };
        let encode = |piece| match piece {
            TextOrToken::Token(id) => vec![id],
            TextOrToken::Text(text) => tokenizer.encode_fragment(text).unwrap_or_default(),
        };
        let close = tokenizer.split_at_control(turn.close.as_bytes());
        Self {
            close_tokens: close.into_iter().flat_map(encode).collect(),
            open: tag(&turn.open),
            close: tag(&turn.close),
            answer: Marker::spaced(&turn.answer, tokenizer),
            pause: Marker::new(&turn.pause, tokenizer),
            calls,
        }
    }
}

/// A [`ToolCallFormat`], and the tools that may be called.
pub struct Calls {
    pub first: Marker,
    pub leading: Marker,
    /// The spellings of `first` and `leading` that can be found within reasoning.
    pub in_reasoning: Marker,
    pub arguments: Notation,
    pub next: Marker,
    pub close: Marker,
    pub tools: Vec<CallableTool>,
    /// Whether a reply may hold only one call.
    pub is_single: bool,
    /// What follows a tool's name and its marker in a call, and not in a mention of one. This is
    /// empty if the notation does not tell the two apart.
    pub openers: Vec<ReplyUnit>,
    /// The control tokens in all the markers of a call.
    pub control_tokens: BTreeSet<u32>,
}

pub enum Notation {
    Json,
    Tagged(Tags),
    Quoted(Pattern),
    Python,
}

impl Notation {
    fn openers(&self, after_arguments: &Marker) -> Vec<ReplyUnit> {
        match self {
            // Small models put the arguments into a string, which the grammar has to correct.
            Self::Json => ['{', '"'].map(ReplyUnit::Char).into(),
            Self::Quoted(_) => vec![ReplyUnit::Char('{')],
            Self::Python => Vec::new(),
            Self::Tagged(tags) => {
                let markers = after_arguments.0.iter().chain([&tags.key]);
                Option::from_iter(markers.map(Pattern::first_unit)).unwrap_or_default()
            }
        }
    }
}

#[derive(Clone)]
pub struct Tags {
    pub key: Pattern,
    pub text: Marker,
    pub json: Marker,
    pub end: Marker,
    pub nested: Nested,
}

/// All that stands before the value of a tagged argument.
pub struct Opening {
    pub key: String,
    pub length: usize,
    /// Whether the markers show that the value is a string.
    pub is_text: bool,
}

impl Tags {
    /// The tags of the argument with this name, which its closing tag may repeat.
    pub fn of_key(&self, key: Option<&str>) -> Self {
        let end = key.map_or_else(|| self.end.clone(), |key| self.end.with_name(key));
        Self {
            end,
            ..self.clone()
        }
    }

    /// Whether an argument's name is also the name of its tag, as in `<city>Oslo</city>`.
    pub fn are_named(&self) -> bool {
        self.end.0.iter().any(|end| end.0.contains(&Atom::Name))
    }

    /// Whether a string has the same markers as any other value.
    pub fn hide_types(&self) -> bool {
        self.text.0[0] == self.json.0[0]
    }

    pub fn opening(&self, input: ReplyInput) -> PartialMatch<Opening> {
        let Some(before) = self.key.at(input)? else {
            return Ok(None);
        };
        let input = input.after(before);
        if self.are_named() && input.char_at(0)? == Some('/') {
            return Ok(None);
        }
        for length in 0..=MAX_KEY_LEN {
            let rest = input.after(length);
            let (as_text, as_json) = (self.text.at(rest)?, self.json.at(rest)?);
            if let Some(marker) = as_text.or(as_json) {
                return Ok(Some(Opening {
                    key: input.text(length),
                    length: before + length + marker,
                    is_text: as_text.is_some() && (as_text > as_json || !self.hide_types()),
                }));
            } else if rest.get(0)?.is_none() {
                break;
            }
        }
        Ok(None)
    }
}

pub struct CallableTool {
    pub name: String,
    /// The name and the marker after it.
    pub head: Marker,
    pub after_arguments: Marker,
    pub schema: Value,
}

pub fn is_in_name(letter: char) -> bool {
    letter.is_alphanumeric() || "_-.:/".contains(letter)
}

impl Calls {
    pub fn new(format: &ToolCallFormat, tools: &[&Tool], tokenizer: &Tokenizer) -> Self {
        let marker = |sources| Marker::new(sources, tokenizer);
        let (after_name, after_arguments) =
            (marker(&format.after_name), marker(&format.after_arguments));
        let callable = |Tool { name, .. }: &Tool, schema| {
            let head = |after: &Pattern| Pattern::literal(name).then(&after.with_name(name));
            CallableTool {
                name: name.clone(),
                head: Marker(after_name.0.iter().map(head).collect()),
                after_arguments: after_arguments.with_name(name),
                schema,
            }
        };
        let mut calls = Self {
            first: Marker::spaced(&format.first, tokenizer),
            leading: Marker::spaced(&format.leading, tokenizer),
            arguments: match &format.arguments {
                Arguments::Json => Notation::Json,
                Arguments::Python => Notation::Python,
                Arguments::Quoted(quote) => Notation::Quoted(Pattern::new(quote, tokenizer)),
                Arguments::Tagged(tags) => Notation::Tagged(Tags {
                    key: Pattern::new(&tags.key, tokenizer),
                    text: marker(&tags.text),
                    json: marker(&tags.json),
                    end: marker(&tags.end),
                    nested: tags.nested.clone(),
                }),
            },
            next: marker(&format.next),
            close: marker(&format.close),
            tools: tools.iter().map(|it| callable(it, it.schema())).collect(),
            in_reasoning: Marker::default(),
            is_single: format.next.is_empty(),
            openers: Vec::new(),
            control_tokens: BTreeSet::new(),
        };
        let starts = calls.first.0.iter().chain(&calls.leading.0);
        let starts = starts.filter(|start| start.units().next().is_some());
        calls.in_reasoning = Marker(starts.cloned().collect());
        calls.openers = calls.arguments.openers(&after_arguments);
        let inner = Marker(match &calls.arguments {
            Notation::Json | Notation::Python => Vec::new(),
            Notation::Quoted(quote) => vec![quote.clone()],
            Notation::Tagged(it) => {
                [slice::from_ref(&it.key), &it.text.0, &it.json.0, &it.end.0].concat()
            }
        });
        let markers = [
            &calls.in_reasoning,
            &after_name,
            &inner,
            &after_arguments,
            &calls.next,
            &calls.close,
        ];
        calls.control_tokens = markers
            .into_iter()
            .flat_map(Marker::control_tokens)
            .collect();
        calls
    }

    /// Whether a marker shows where a tool's name ends.
    pub fn has_delimited_names(&self) -> bool {
        self.tools.iter().all(|tool| {
            (tool.head.0.iter()).all(|head| head.units().count() > tool.name.chars().count())
        })
    }

    /// Whether the [`Self::head`] of this length is only prose, because it has no control token and
    /// no arguments follow it.
    pub fn is_mention(&self, input: ReplyInput, length: usize) -> Result<bool, NeedMoreInput> {
        if self.openers.is_empty()
            || input.units[..length]
                .iter()
                .any(|it| it.as_char().is_none())
        {
            return Ok(false);
        }
        let rest = input.after(length);
        let next = rest.get(rest.blank()?)?;
        Ok(next.is_none_or(|unit| !self.openers.contains(&unit)))
    }

    /// Matches `start`, a tool's name and the marker after the name. Returns their total length and
    /// the tool's index.
    pub fn head(&self, start: &Marker, input: ReplyInput) -> PartialMatch<(usize, usize)> {
        let Some(before) = start.at(input)? else {
            return Ok(None);
        };
        let input = input.after(before);
        for (index, tool) in self.tools.iter().enumerate() {
            // Where no marker follows the name, it could be the beginning of a longer one.
            if let Some(length) = tool.head.at(input)?
                && (length > tool.name.chars().count()
                    || !input.char_at(length)?.is_some_and(is_in_name))
            {
                return Ok(Some((before + length, index)));
            }
        }
        Ok(None)
    }
}
