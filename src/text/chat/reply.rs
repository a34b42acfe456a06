//! Turns a reply's tokens into events, by detokenizing, applying stop strings and then parsing.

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
}

impl Reply {
    pub(super) fn new(parser: ReplyParser, tokenizer: &Arc<Tokenizer>) -> Self {
        Self {
            tokenizer: tokenizer.clone(),
            decoder: StreamDecoder::default(),
            stops: StopStrings::default(),
            parser,
        }
    }

    /// Starts a reply that is all text, with no reasoning or tool calls.
    pub fn plain(tokenizer: &Arc<Tokenizer>) -> Self {
        let parser = ReplyParser::new(Syntax::default(), ReplyStart::Text, false, tokenizer);
        Self::new(parser, tokenizer)
    }

    /// Adds stop strings. One that spells a control token stops the reply at that token.
    pub fn with_stops(mut self, stops: &[String]) -> Self {
        self.stops.add(stops);
        self
    }

    /// Adds the next token, which must not be the end-of-generation token, and returns the events
    /// that it completes.
    pub fn push(&mut self, token: u32) -> Vec<Event> {
        let text = self.decoder.push(&self.tokenizer, token);
        let (mut text, mut control) = (self.stops.push(&text), None);
        if self.tokenizer.is_control(token) {
            text += &self.stops.interrupt(&self.tokenizer.token_bytes(token));
            control = self
                .stops
                .met()
                .is_none()
                .then_some(ReplyUnit::Control(token));
        }
        self.parser
            .push(text.chars().map(ReplyUnit::Char).chain(control))
    }

    /// Ends the reply, and returns the events for any text that was still held back.
    pub fn finish(&mut self) -> Vec<Event> {
        let text = self.stops.push(&self.decoder.finish()) + &self.stops.release();
        let mut events = self.parser.push(text.chars().map(ReplyUnit::Char));
        events.extend(self.parser.finish());
        events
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
        self.parser.calls
    }
}
