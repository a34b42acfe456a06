//! Tells calls that end a model's reasoning from a mention of calls within it.
//!
//! Models forget to close their reasoning before a call, and they also quote markers and draft
//! whole calls while they reason. So calls within reasoning count only if they are whole, fit their
//! tools' schemas, and end the reply. Until that is known, their events are kept here.

use std::ops::Range;

use serde::de::IgnoredAny;

use super::event::Event;
use super::parser::{Progress, ReplyParser};
use super::pattern::{NeedMoreInput, PartialMatch, ReplyInput, ReplyUnit};
use super::syntax::{Calls, Syntax};
use crate::grammar::schema;

#[derive(Clone)]
pub struct Draft {
    /// Reads the calls as it would outside reasoning.
    parser: ReplyParser,
    /// How much of the input it has read.
    length: usize,
    events: Vec<Event>,
    /// The arguments that have been read, and not yet searched for the head of another call.
    unsearched: Range<usize>,
    /// How much of the input has been searched for the tag that closes the reasoning.
    searched: usize,
    /// Whether that tag has been taken for a part of an argument.
    quotes_close: bool,
    /// Whether that tag has ended the draft.
    is_closed: bool,
    /// Up to this length, a reasoning budget leaves the draft alone.
    grace: usize,
}

pub enum Verdict {
    /// No call begins within this much of the input.
    Mention { length: usize },
    /// All the input is calls.
    Calls(Vec<Event>),
}

impl Draft {
    /// `parser` has read the first call's name, which took `length` and gave `events`.
    pub fn new(parser: ReplyParser, length: usize, events: Vec<Event>, grace: usize) -> Self {
        Self {
            parser,
            length,
            events,
            unsearched: 0..0,
            searched: length,
            quotes_close: false,
            is_closed: false,
            grace,
        }
    }

    /// If a closing tag would now end the reasoning, returns the part of `held` in which one may
    /// have begun.
    pub fn closable_part<'a>(&self, held: &'a [ReplyUnit]) -> Option<&'a [ReplyUnit]> {
        (self.is_past_grace() && !self.is_closed).then(|| &held[self.searched..])
    }

    fn is_past_grace(&self) -> bool {
        self.searched > self.grace && !self.quotes_close
    }

    /// Reads on in `input`, which begins where the draft does.
    pub fn read(
        &mut self,
        syntax: &Syntax,
        calls: &Calls,
        input: ReplyInput,
    ) -> Result<Verdict, NeedMoreInput> {
        loop {
            let close = self.find_close(syntax, input);
            let mut before = ReplyInput {
                units: &input.units[..self.searched],
                is_final: matches!(close, Ok(None)),
            };
            let verdict = self.read_calls(calls, before);
            let (Err(NeedMoreInput), Ok(Some(length))) = (&verdict, close) else {
                return verdict;
            };
            let end = self.searched + length;
            // After the grace, a budget may have forced the tag, which must not get into a call.
            let is_text = syntax.close.control_tokens().next().is_none();
            if is_text && !self.is_past_grace() && self.is_in_arguments() {
                (self.searched, self.quotes_close) = (end, true);
                continue;
            }
            // The tag ends the reasoning. Whole calls before it count if no answer follows.
            (before.is_final, self.is_closed) = (true, true);
            let (verdict, rest) = (self.clone().read_calls(calls, before)?, input.after(end));
            return Ok(match verdict {
                Verdict::Calls(_) if rest.get(rest.blank()?)?.is_some() => self.mention(),
                verdict => verdict,
            });
        }
    }

    /// Moves `searched` to the next closing tag, and returns that tag's length.
    fn find_close(&mut self, syntax: &Syntax, input: ReplyInput) -> PartialMatch<usize> {
        while input.get(self.searched)?.is_some() {
            if let Some(length) = syntax.close.at(input.after(self.searched))? {
                return Ok(Some(length));
            }
            self.searched += 1;
        }
        Ok(None)
    }

    fn read_calls(&mut self, calls: &Calls, input: ReplyInput) -> Result<Verdict, NeedMoreInput> {
        loop {
            // A call that was only begun must not take the real one for its argument.
            while !self.unsearched.is_empty() {
                let length = self.unsearched.start;
                if calls
                    .head(&calls.in_reasoning, input.after(length))?
                    .is_some()
                {
                    return Ok(Verdict::Mention { length });
                }
                self.unsearched.start += 1;
            }
            let rest = input.after(self.length);
            let has_ended = rest.get(0)?.is_none();
            if has_ended && self.parser.is_after_calls() {
                return Ok(Verdict::Calls(self.take_events(calls)));
            }
            let is_argument = self.parser.is_in_arguments();
            let (length, events, progress) = self.parser.try_step(rest)?;
            let is_sound = events.into_iter().all(|event| self.add(event))
                && match progress {
                    Progress::Within => !has_ended,
                    Progress::Closed(tool) => self.fits(&calls.tools[tool].schema),
                    Progress::Broken => false,
                };
            if !is_sound {
                return Ok(self.mention());
            } else if is_argument {
                self.unsearched = self.length..self.length + length;
            }
            self.length += length;
        }
    }

    fn mention(&self) -> Verdict {
        Verdict::Mention {
            length: self.length,
        }
    }

    /// Where only one call is allowed, the grammar would have ended an answer after the first.
    fn take_events(&mut self, calls: &Calls) -> Vec<Event> {
        let is_second = |event: &Event| matches!(event, Event::Call { .. });
        let second = self.events.iter().skip(1).position(is_second);
        if let Some(second) = second.filter(|_| calls.is_single) {
            self.events.truncate(1 + second);
        }
        std::mem::take(&mut self.events)
    }

    /// Keeps an event, and returns whether it belongs in a sequence of calls.
    fn add(&mut self, event: Event) -> bool {
        let belongs = match &event {
            Event::Text(text) | Event::Reasoning(text) => return text.trim().is_empty(),
            Event::Call { .. } => true,
            Event::Arguments { delta, .. } => self.arguments().is_some() || delta.starts_with('{'),
        };
        event.append_to(&mut self.events);
        belongs
    }

    /// Whether the input so far ends within arguments that can still become valid JSON.
    fn is_in_arguments(&self) -> bool {
        let parsed = serde_json::from_str::<IgnoredAny>(self.arguments().unwrap_or_default());
        self.parser.is_in_arguments() && parsed.is_err_and(|error| error.is_eof())
    }

    /// The arguments of the last call, once they have begun.
    fn arguments(&self) -> Option<&str> {
        match self.events.last() {
            Some(Event::Arguments { delta, .. }) => Some(delta),
            _ => None,
        }
    }

    fn fits(&self, parameters: &serde_json::Value) -> bool {
        let arguments = self
            .arguments()
            .and_then(|json| serde_json::from_str(json).ok());
        arguments.is_some_and(|arguments| {
            let schema = schema::of_tool(parameters);
            schema.fits(schema.root, &arguments)
        })
    }
}
