//! From a reply's tokens to its events: decoding, then stop strings, then the parser.

use std::sync::Arc;

use super::parser::{Event, Parser};
use super::pattern::Unit;
use super::syntax::{Opening, Syntax};
use crate::Tokenizer;
use crate::stop::StopStrings;
use crate::tokenizer::StreamDecoder;

#[derive(Clone)]
pub struct Reply {
    tokenizer: Arc<Tokenizer>,
    decoder: StreamDecoder,
    stops: StopStrings,
    parser: Parser,
}

impl Reply {
    pub(super) fn new(parser: Parser, tokenizer: &Arc<Tokenizer>) -> Self {
        Self {
            tokenizer: tokenizer.clone(),
            decoder: StreamDecoder::default(),
            stops: StopStrings::default(),
            parser,
        }
    }

    /// All of it is text.
    pub fn plain(tokenizer: &Arc<Tokenizer>) -> Self {
        let parser = Parser::new(Syntax::default(), Opening::Text, false, tokenizer);
        Self::new(parser, tokenizer)
    }

    /// One that spells a control token stops at that token.
    pub fn with_stops(mut self, stops: &[String]) -> Self {
        self.stops.add(stops);
        self
    }

    /// Takes any token but the one that ends the reply.
    pub fn push(&mut self, token: u32) -> Vec<Event> {
        let text = self.decoder.push(&self.tokenizer, token);
        let (mut text, mut control) = (self.stops.push(&text), None);
        if self.tokenizer.is_control(token) {
            text += &self.stops.interrupt(&self.tokenizer.token_bytes(token));
            control = self.stops.met().is_none().then_some(Unit::Control(token));
        }
        self.parser
            .push(text.chars().map(Unit::Char).chain(control))
    }

    /// What was held back in vain.
    pub fn finish(&mut self) -> Vec<Event> {
        let text = self.stops.push(&self.decoder.finish()) + &self.stops.release();
        let mut events = self.parser.push(text.chars().map(Unit::Char));
        events.extend(self.parser.finish());
        events
    }

    /// Whether a stop string can end it.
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
