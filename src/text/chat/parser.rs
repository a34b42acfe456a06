//! Splits a streamed reply into reasoning, text and tool calls. Text that could still become a
//! marker is held back, so the events add up to the same however the reply is cut into pieces.

use std::sync::Arc;

use super::arguments::ArgumentParser;
use super::draft::{Draft, Verdict};
use super::event::Event;
use super::pattern::{Marker, NeedMoreInput, ReplyInput, ReplyUnit};
use super::syntax::{ReplyStart, Syntax};
use crate::Tokenizer;

/// The length of a generated call id. Mistral's templates take no other length.
pub const ID_LENGTH: usize = 9;

/// How many characters of drafted calls a reasoning budget overlooks in one reply. This is enough
/// to finish a usual call.
const DRAFT_GRACE: usize = 512;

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
    AfterArguments {
        tool: usize,
    },
    BetweenCalls,
}

#[derive(Clone)]
pub struct ReplyParser {
    syntax: Arc<Syntax>,
    tokenizer: Arc<Tokenizer>,
    /// Whether the tags of reasoning are reported with it.
    is_raw: bool,
    state: ParserState,
    /// Whether a marker has just ended. Line breaks after one are only separators, and are dropped.
    is_after_marker: bool,
    held: Vec<ReplyUnit>,
    events: Vec<Event>,
    calls: usize,
    /// The calls that may be ending the reasoning. Their text is the start of `held`.
    draft: Option<Box<Draft>>,
    /// How much of `held` has turned out to only mention a call.
    mentioned: usize,
    /// What is left of [`DRAFT_GRACE`].
    grace: usize,
}

/// What a step has told about the calls in a [`Draft`].
pub enum Progress {
    Within,
    /// The arguments of a call to this tool have ended, and its closing marker has followed them.
    Closed(usize),
    /// A marker is missing, or reasoning has begun again.
    Broken,
}

impl ReplyParser {
    pub fn new(
        syntax: Arc<Syntax>,
        opening: ReplyStart,
        is_raw: bool,
        tokenizer: &Arc<Tokenizer>,
    ) -> Self {
        Self {
            syntax,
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
            draft: None,
            mentioned: 0,
            grace: DRAFT_GRACE,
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

    /// Whether a stop string that spells the next control token would be in the answer.
    pub fn is_in_answer(&self) -> bool {
        !matches!(
            self.state,
            ParserState::Reasoning | ParserState::Arguments { .. }
        )
    }

    /// A control token that is held back may begin the closing tag, which must not start over.
    pub fn is_reasoning(&self) -> bool {
        let held = match &self.draft {
            Some(draft) => draft.closable_part(&self.held),
            None => Some(&self.held[..]),
        };
        matches!(self.state, ParserState::Reasoning)
            && held.is_some_and(|held| held.iter().all(|unit| unit.as_char().is_some()))
    }

    pub fn is_in_arguments(&self) -> bool {
        matches!(self.state, ParserState::Arguments { .. })
    }

    pub fn closing_tokens(&self) -> Vec<u32> {
        self.syntax.close_tokens.clone()
    }

    /// Whether the last call has ended, with all its own markers.
    pub fn is_after_calls(&self) -> bool {
        matches!(
            self.state,
            ParserState::Start | ParserState::Text | ParserState::BetweenCalls
        )
    }

    /// Takes one step through a [`Draft`], and returns its length, its events and what it has told.
    pub fn try_step(
        &mut self,
        input: ReplyInput,
    ) -> Result<(usize, Vec<Event>, Progress), NeedMoreInput> {
        let (syntax, mut progress) = (self.syntax.clone(), Progress::Within);
        if let (&ParserState::AfterArguments { tool }, Some(calls)) = (&self.state, &syntax.calls) {
            let closer = calls.tools[tool].after_arguments.at(input)?;
            progress = closer.map_or(Progress::Broken, |_| Progress::Closed(tool));
        }
        let length = self.step(&syntax, input)?;
        if matches!(self.state, ParserState::Reasoning) {
            progress = Progress::Broken;
        }
        Ok((length, std::mem::take(&mut self.events), progress))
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
                } else if let Some(length) = syntax.close.at(input)? {
                    // Some models say that they will not reason with the closing tag alone.
                    return Ok(self.pass_tag(input, length, ParserState::Start));
                } else if let Some(calls) = calls
                    && let Some(length) = self.begin_call(syntax, &calls.leading, input)?
                {
                    return Ok(length);
                }
                let length = syntax.answer.at(input)?.unwrap_or(0);
                self.state = ParserState::Text;
                Ok(length)
            }
            (ParserState::Reasoning, _) => self.reason(syntax, input),
            (ParserState::Text, _) | (_, None) => {
                if let Some(calls) = &syntax.calls
                    && let Some((length, _)) = calls.head(&calls.first, input)?
                    && !calls.is_mention(input, length)?
                {
                    self.begin_call(syntax, &calls.first, input)?;
                    return Ok(length);
                } else if let Some(length) = syntax.pause.at(input)? {
                    self.state = ParserState::Start;
                    return Ok(length);
                }
                // A control token that is not a marker has no text.
                self.emit(Event::Text(input.text(1)));
                Ok(1)
            }
            (ParserState::Arguments { tool, reader }, Some(calls)) => {
                let (schema, mut delta) = (&calls.tools[*tool].schema, String::new());
                let length = reader.step(&calls.arguments, schema, input, &mut delta)?;
                if reader.is_done {
                    self.state = ParserState::AfterArguments { tool: *tool };
                }
                let index = self.calls - 1;
                self.emit(Event::Arguments { index, delta });
                Ok(length)
            }
            (ParserState::AfterArguments { tool }, Some(calls)) => {
                let length = calls.tools[*tool].after_arguments.at(input)?.unwrap_or(0);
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

    fn reason(&mut self, syntax: &Syntax, input: ReplyInput) -> Result<usize, NeedMoreInput> {
        let calls = syntax.calls.as_ref();
        if let Some((draft, calls)) = self.draft.as_mut().zip(calls) {
            match draft.read(syntax, calls, input)? {
                Verdict::Mention { length } => {
                    (self.mentioned, self.grace) = (length, self.grace.saturating_sub(length))
                }
                Verdict::Calls(events) => {
                    self.events.extend(events);
                    (self.state, self.draft) = (ParserState::BetweenCalls, None);
                    return Ok(input.units.len());
                }
            }
            self.draft = None;
        }
        if let Some(length) = syntax.close.at(input)? {
            self.mentioned = 0;
            return Ok(self.pass_tag(input, length, ParserState::Start));
        }
        if let Some(calls) = calls.filter(|_| self.mentioned == 0)
            && let Some((length, _)) = calls.head(&calls.in_reasoning, input)?
        {
            let mut parser = Self::new(
                self.syntax.clone(),
                ReplyStart::Text,
                false,
                &self.tokenizer,
            );
            parser.calls = self.calls;
            parser.begin_call(syntax, &calls.in_reasoning, input)?;
            let events = std::mem::take(&mut parser.events);
            self.draft = Some(Box::new(Draft::new(parser, length, events, self.grace)));
            return Ok(0);
        }
        self.mentioned = self.mentioned.saturating_sub(1);
        let is_shown = match input.units[0] {
            ReplyUnit::Char(_) => true,
            ReplyUnit::Control(id) => calls.is_some_and(|it| it.control_tokens.contains(&id)),
        };
        self.spell_as_reasoning(&input.units[..usize::from(is_shown)]);
        Ok(1)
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
        self.spell_as_reasoning(&input.units[..if self.is_raw { length } else { 0 }]);
        length
    }

    fn spell_as_reasoning(&mut self, units: &[ReplyUnit]) {
        for unit in units {
            self.emit(Event::Reasoning(match *unit {
                ReplyUnit::Char(letter) => letter.into(),
                ReplyUnit::Control(id) => {
                    String::from_utf8_lossy(&self.tokenizer.token_bytes(id)).into()
                }
            }));
        }
    }

    fn emit(&mut self, event: Event) {
        event.append_to(&mut self.events);
    }
}
