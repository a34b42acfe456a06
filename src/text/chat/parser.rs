//! Splits a streamed reply into reasoning, text and tool calls. Text that could still become a
//! marker is held back, so the events add up to the same however the reply is cut into pieces.

use std::sync::Arc;

use super::arguments::ArgumentParser;
use super::event::Event;
use super::pattern::{Marker, NeedMoreInput, ReplyInput, ReplyUnit};
use super::syntax::{ReplyStart, Syntax};
use crate::Tokenizer;

/// The length of a generated call id. Mistral's templates take no other length.
pub const ID_LENGTH: usize = 9;

#[derive(Clone)]
enum ParserState {
    /// Reasoning, an answer or a call may begin here.
    Start,
    Reasoning,
    Text,
    Arguments {
        tool: usize,
        reader: ArgumentParser,
    },
    AfterArguments,
    BetweenCalls,
}

#[derive(Clone)]
pub struct ReplyParser {
    syntax: Arc<Syntax>,
    tokenizer: Arc<Tokenizer>,
    /// Whether reasoning and its tags are reported as ordinary text.
    is_raw: bool,
    state: ParserState,
    /// Whether a marker has just ended. Line breaks after one are only separators, and are dropped.
    is_after_marker: bool,
    held: Vec<ReplyUnit>,
    events: Vec<Event>,
    pub calls: usize,
}

impl ReplyParser {
    pub fn new(
        syntax: Syntax,
        opening: ReplyStart,
        is_raw: bool,
        tokenizer: &Arc<Tokenizer>,
    ) -> Self {
        Self {
            syntax: Arc::new(syntax),
            tokenizer: tokenizer.clone(),
            is_raw,
            state: match opening {
                ReplyStart::Any | ReplyStart::Answer => ParserState::Start,
                ReplyStart::Reasoning => ParserState::Reasoning,
                ReplyStart::Text => ParserState::Text,
            },
            is_after_marker: !is_raw
                && matches!(opening, ReplyStart::Reasoning | ReplyStart::Answer),
            held: Vec::new(),
            events: Vec::new(),
            calls: 0,
        }
    }

    pub fn push(&mut self, units: impl IntoIterator<Item = ReplyUnit>) -> Vec<Event> {
        self.held.extend(units);
        self.advance(false)
    }

    /// Flushes what was held back. An incomplete marker becomes text, unless it belongs to a call
    /// that was cut short.
    pub fn finish(&mut self) -> Vec<Event> {
        self.advance(matches!(
            self.state,
            ParserState::Start | ParserState::Reasoning | ParserState::Text
        ))
    }

    fn advance(&mut self, is_final: bool) -> Vec<Event> {
        let (syntax, mut held) = (self.syntax.clone(), std::mem::take(&mut self.held));
        let mut done = 0;
        while done < held.len() {
            let units = &held[done..];
            match self.step(&syntax, ReplyInput { units, is_final }) {
                Ok(length) => done += length,
                Err(NeedMoreInput) => break,
            }
        }
        held.drain(..done);
        self.held = held;
        std::mem::take(&mut self.events)
    }

    /// Returns how much of the input it has used.
    fn step(&mut self, syntax: &Syntax, input: ReplyInput) -> Result<usize, NeedMoreInput> {
        if self.is_after_marker && input.char_at(0)? == Some('\n') {
            return Ok(1);
        }
        self.is_after_marker = false;
        match (&mut self.state, &syntax.calls) {
            (ParserState::Start, calls) => {
                if let Some(length) = syntax.open.at(input)? {
                    return Ok(self.pass_tag(input, length, ParserState::Reasoning));
                } else if let Some(calls) = calls
                    && let Some(length) = self.begin_call(syntax, &calls.leading, input)?
                {
                    return Ok(length);
                }
                let length = syntax.answer.at(input)?.unwrap_or(0);
                self.state = ParserState::Text;
                Ok(length)
            }
            (ParserState::Reasoning, _) => match syntax.close.at(input)? {
                Some(length) => Ok(self.pass_tag(input, length, ParserState::Start)),
                None if self.is_raw => Ok(self.emit_char(input, Event::Text)),
                None => Ok(self.emit_char(input, Event::Reasoning)),
            },
            (ParserState::Text, _) | (_, None) => {
                if let Some(calls) = &syntax.calls
                    && let Some(length) = self.begin_call(syntax, &calls.first, input)?
                {
                    return Ok(length);
                } else if let Some(length) = syntax.pause.at(input)? {
                    self.state = ParserState::Start;
                    return Ok(length);
                }
                Ok(self.emit_char(input, Event::Text))
            }
            (ParserState::Arguments { tool, reader }, Some(calls)) => {
                let (schema, mut delta) = (&calls.tools[*tool].schema, String::new());
                let length = reader.step(&calls.arguments, schema, input, &mut delta)?;
                if reader.is_done {
                    self.state = ParserState::AfterArguments;
                }
                let index = self.calls - 1;
                self.emit(Event::Arguments { index, delta });
                Ok(length)
            }
            (ParserState::AfterArguments, Some(calls)) => {
                let length = calls.after_arguments.at(input)?.unwrap_or(0);
                self.state = ParserState::BetweenCalls;
                Ok(length)
            }
            (ParserState::BetweenCalls, Some(calls)) => {
                if let Some(length) = self.begin_call(syntax, &calls.next, input)? {
                    return Ok(length);
                } else if input.char_at(0)?.is_some_and(char::is_whitespace) {
                    return Ok(1);
                }
                let length = calls.close.at(input)?;
                if length.unwrap_or(0) == 0 {
                    self.state = ParserState::Text;
                }
                Ok(length.unwrap_or(0))
            }
        }
    }

    fn begin_call(
        &mut self,
        syntax: &Syntax,
        start: &Marker,
        input: ReplyInput,
    ) -> Result<Option<usize>, NeedMoreInput> {
        let Some(calls) = &syntax.calls else {
            return Ok(None);
        };
        Ok(calls.head(start, input)?.map(|(length, tool)| {
            self.emit(Event::Call {
                index: self.calls,
                id: (0..ID_LENGTH).map(|_| fastrand::alphanumeric()).collect(),
                name: calls.tools[tool].name.clone(),
            });
            let reader = ArgumentParser::default();
            (self.state, self.calls) = (ParserState::Arguments { tool, reader }, self.calls + 1);
            length
        }))
    }

    fn pass_tag(&mut self, input: ReplyInput, length: usize, next: ParserState) -> usize {
        (self.state, self.is_after_marker) = (next, !self.is_raw);
        for unit in &input.units[..if self.is_raw { length } else { 0 }] {
            self.emit(Event::Text(match *unit {
                ReplyUnit::Char(letter) => letter.into(),
                ReplyUnit::Control(id) => {
                    String::from_utf8_lossy(&self.tokenizer.token_bytes(id)).into()
                }
            }));
        }
        length
    }

    /// Emits the next character. A control token that is not a marker emits nothing.
    fn emit_char(&mut self, input: ReplyInput, kind: fn(String) -> Event) -> usize {
        self.emit(kind(input.text(1)));
        1
    }

    fn emit(&mut self, event: Event) {
        use Event::{Arguments, Reasoning, Text};
        match (self.events.last_mut(), &event) {
            (_, Text(new) | Reasoning(new) | Arguments { delta: new, .. }) if new.is_empty() => {}
            (Some(Text(old)), Text(new))
            | (Some(Reasoning(old)), Reasoning(new))
            | (Some(Arguments { delta: old, .. }), Arguments { delta: new, .. }) => *old += new,
            _ => self.events.push(event),
        }
    }
}
