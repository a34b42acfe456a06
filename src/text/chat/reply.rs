//! Turns a reply's tokens into events, by detokenizing, parsing, and then applying stop strings to
//! the answer.

use std::sync::Arc;

use super::event::Event;
use super::parser::ReplyParser;
use super::pattern::ReplyUnit;
use super::syntax::{ReplyStart, Syntax};
use crate::Tokenizer;
use crate::stop::StopStrings;
use crate::tokenizer::StreamDecoder;

#[derive(Clone)]
pub struct Reply {
    tokenizer: Arc<Tokenizer>,
    decoder: StreamDecoder,
    stops: StopStrings,
    parser: ReplyParser,
    /// Whether reasoning is reported as ordinary text.
    is_raw: bool,
    calls: usize,
}

impl Reply {
    pub(super) fn new(
        syntax: Syntax,
        opening: ReplyStart,
        is_raw: bool,
        tokenizer: &Arc<Tokenizer>,
    ) -> Self {
        Self {
            tokenizer: tokenizer.clone(),
            decoder: StreamDecoder::default(),
            stops: StopStrings::default(),
            parser: ReplyParser::new(Arc::new(syntax), opening, is_raw, tokenizer),
            is_raw,
            calls: 0,
        }
    }

    /// Starts a reply that is all text, with no reasoning or tool calls.
    pub fn plain(tokenizer: &Arc<Tokenizer>) -> Self {
        Self::new(Syntax::default(), ReplyStart::Text, false, tokenizer)
    }

    /// Adds stop strings, which apply to the answer and not to reasoning or calls. One that spells
    /// a control token stops the reply at that token.
    pub fn with_stops(mut self, stops: &[String]) -> Self {
        self.stops.add(stops);
        self
    }

    /// Adds the next token, which must not be the end-of-generation token, and returns the events
    /// that it completes.
    pub fn push(&mut self, token: u32) -> Vec<Event> {
        let text = self.decoder.push(&self.tokenizer, token);
        let mut events = Vec::new();
        self.parse(text.chars().map(ReplyUnit::Char), &mut events);
        if self.tokenizer.is_control(token) {
            let stop = self.stops.spelt_by(&self.tokenizer.token_bytes(token));
            match stop.filter(|_| self.parser.is_in_answer()) {
                Some(stop) => {
                    self.flush(&mut events);
                    self.stops.meet(stop);
                }
                None => {
                    self.parse([ReplyUnit::Control(token)], &mut events);
                    // A stop string cannot match across a control token.
                    Event::Text(self.stops.release()).append_to(&mut events);
                }
            }
        }
        events
    }

    /// Ends the reply, and returns the events for any text that was still held back.
    pub fn finish(&mut self) -> Vec<Event> {
        let (text, mut events) = (self.decoder.finish(), Vec::new());
        self.parse(text.chars().map(ReplyUnit::Char), &mut events);
        self.flush(&mut events);
        events
    }

    fn parse(&mut self, units: impl IntoIterator<Item = ReplyUnit>, events: &mut Vec<Event>) {
        let parsed = self.parser.push(units);
        self.pass(parsed, events);
    }

    fn flush(&mut self, events: &mut Vec<Event>) {
        let parsed = self.parser.finish();
        self.pass(parsed, events);
        Event::Text(self.stops.release()).append_to(events);
    }

    /// Passes on the events that come before any stop string.
    fn pass(&mut self, parsed: Vec<Event>, events: &mut Vec<Event>) {
        for event in parsed {
            if self.stops.met().is_some() {
                return;
            } else if !matches!(event, Event::Text(_)) {
                Event::Text(self.stops.release()).append_to(events);
            }
            self.calls += usize::from(matches!(event, Event::Call { .. }));
            let event = match event {
                Event::Text(text) => Event::Text(self.stops.push(&text)),
                Event::Reasoning(text) if self.is_raw => Event::Text(text),
                other => other,
            };
            event.append_to(events);
        }
    }

    /// Whether the tokens so far end inside reasoning, at a place where it can be closed. That is
    /// not so within a character, the closing tag, or the beginning of what may be a call, after
    /// which this can become true again.
    pub fn is_reasoning(&self) -> bool {
        self.parser.is_reasoning() && self.decoder.clone().finish().is_empty()
    }

    /// The tokens that close the reasoning from here, which the reply's grammar accepts. There are
    /// none unless [`Self::is_reasoning`].
    pub fn reasoning_end(&self) -> Vec<u32> {
        match self.is_reasoning() {
            true => self.parser.closing_tokens(),
            false => Vec::new(),
        }
    }

    /// Whether a stop string can end the reply.
    pub fn has_stops(&self) -> bool {
        !self.stops.is_empty()
    }

    /// The stop string that has ended the reply.
    pub fn stopped_at(&self) -> Option<&str> {
        self.stops.met()
    }

    pub fn calls(&self) -> usize {
        self.calls
    }
}
