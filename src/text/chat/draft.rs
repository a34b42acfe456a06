//! Tells calls that end a model's reasoning from a mention of calls within it.
//!
//! Models forget to close their reasoning before a call, and they also quote markers and draft
//! whole calls while they reason. So calls within reasoning count only if they are whole, fit their
//! tools' schemas, and end the reply. Until that is known, their events are kept here.

use super::event::Event;
use super::parser::{Progress, ReplyParser};
use super::pattern::{NeedMoreInput, ReplyInput};
use super::syntax::{Calls, Syntax};
use crate::grammar::schema;

#[derive(Clone)]
pub struct Draft {
    /// Reads the calls as it would outside reasoning.
    parser: ReplyParser,
    /// How much of the input it has read.
    length: usize,
    events: Vec<Event>,
}

pub enum Verdict {
    /// This much of the input is reasoning.
    Mention { length: usize },
    /// All the input is calls.
    Calls(Vec<Event>),
}

impl Draft {
    /// `parser` has read the first call's name, which took `length` and gave `events`.
    pub fn new(parser: ReplyParser, length: usize, events: Vec<Event>) -> Self {
        Self {
            parser,
            length,
            events,
        }
    }

    /// Reads on in `input`, which begins where the draft does.
    pub fn read(&mut self, syntax: &Syntax, input: ReplyInput) -> Result<Verdict, NeedMoreInput> {
        loop {
            let rest = input.after(self.length);
            let mention = Verdict::Mention {
                length: self.length,
            };
            let has_ended = rest.get(0)?.is_none();
            if has_ended && self.parser.is_after_calls() {
                return Ok(Verdict::Calls(std::mem::take(&mut self.events)));
            }
            let (Some(calls), None) = (&syntax.calls, syntax.close.at(rest)?) else {
                return Ok(mention);
            };
            let (length, events, progress) = self.parser.try_step(rest)?;
            let is_sound = events.into_iter().all(|event| self.add(event, calls))
                && match progress {
                    Progress::Within => !has_ended,
                    Progress::Closed(tool) => self.fits(&calls.tools[tool].schema),
                    Progress::Broken => false,
                };
            if !is_sound {
                return Ok(mention);
            }
            self.length += length;
        }
    }

    /// Keeps an event, and returns whether it belongs in a sequence of calls.
    fn add(&mut self, event: Event, calls: &Calls) -> bool {
        let belongs = match &event {
            Event::Text(text) | Event::Reasoning(text) => return text.trim().is_empty(),
            Event::Call { .. } => !calls.next.is_empty(),
            Event::Arguments { delta, .. } => self.arguments().is_some() || delta.starts_with('{'),
        };
        event.append_to(&mut self.events);
        belongs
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
