//! Parses a tool call's arguments as they are streamed, and converts them to JSON.

use std::sync::Arc;

use serde_json::Value;

use super::elements::ElementReader;
use super::formats::Nested;
use super::pattern::{MAX_KEY_LEN, Marker, NeedMoreInput, Pattern, ReplyInput, ReplyUnit};
use super::python_literal::{self, PythonReader, push_escaped};
use super::schema_variants::ArgumentTypes;
use super::syntax::{Notation, Tags};

#[derive(Clone, Default)]
pub struct ArgumentParser {
    /// The brackets that are open.
    nesting: Vec<char>,
    state: ArgumentState,
    /// The schema is read when it is first needed.
    types: Option<Arc<ArgumentTypes>>,
    /// The text and the JSON so far, where the types are known only once the call is whole.
    held: Box<(Vec<ReplyUnit>, String)>,
    /// The marker that ends the tagged value which is being read.
    end: Marker,
    python: PythonReader,
    elements: ElementReader,
    pub is_done: bool,
}

#[derive(Clone, Default)]
enum ArgumentState {
    #[default]
    Structure,
    Key,
    String,
    /// The position is inside a string, just after a backslash.
    Escape,
    /// The position is inside a value whose type is known only once it is complete.
    Value {
        key: String,
        text: String,
    },
}

impl ArgumentParser {
    /// Consumes the start of `input`, appends its JSON form to `json`, and returns the length
    /// consumed.
    pub fn step(
        &mut self,
        notation: &Notation,
        schema: &Value,
        input: ReplyInput,
        json: &mut String,
    ) -> Result<usize, NeedMoreInput> {
        match notation {
            Notation::Json => Ok(self.json(input.char_at(0)?, json)),
            Notation::Python => {
                let letter = input.char_at(0)?;
                self.is_done = letter.is_some_and(|it| self.python.push_argument(it, json));
                Ok(1)
            }
            Notation::Tagged(tags) => {
                let types = self
                    .types
                    .get_or_insert_with(|| Arc::new(ArgumentTypes::new(schema)))
                    .clone();
                match types.is_union() && tags.hide_types() {
                    true => self.union(tags, &types, input, json),
                    false => self.tagged(tags, &types, input, json),
                }
            }
            Notation::Quoted(quote) => self.quoted(quote, input, json),
        }
    }

    /// Holds back a call whose schema has several variants, since any argument may be the one that
    /// decides the types of the others.
    fn union(
        &mut self,
        tags: &Tags,
        types: &ArgumentTypes,
        input: ReplyInput,
        json: &mut String,
    ) -> Result<usize, NeedMoreInput> {
        let mut delta = String::new();
        let length = self.tagged(tags, types, input, &mut delta)?;
        let (units, first) = &mut *self.held;
        units.extend(input.units.iter().take(length));
        *first += &delta;
        if self.is_done {
            let best = types.best_reading(first, |types| Self::read_whole(tags, &types, units));
            *json += best.as_ref().unwrap_or(first);
        }
        Ok(length)
    }

    fn read_whole(tags: &Tags, types: &ArgumentTypes, units: &[ReplyUnit]) -> String {
        let (mut parser, mut json, mut done) = (Self::default(), String::new(), 0);
        let whole = ReplyInput {
            units,
            is_final: true,
        };
        while !parser.is_done
            && done <= units.len()
            && let Ok(length) = parser.tagged(tags, types, whole.after(done), &mut json)
        {
            done += length;
        }
        json
    }

    fn json(&mut self, letter: Option<char>, json: &mut String) -> usize {
        let Some(letter) = letter else { return 1 };
        match (&self.state, letter) {
            (ArgumentState::String, '\\') => self.state = ArgumentState::Escape,
            (ArgumentState::String, '"') => self.state = ArgumentState::Structure,
            (ArgumentState::String | ArgumentState::Escape, _) | (_, '"') => {
                self.state = ArgumentState::String
            }
            _ if self.nesting.is_empty() && letter.is_whitespace() => return 1,
            _ => self.nest(letter),
        }
        json.push(letter);
        1
    }

    fn nest(&mut self, letter: char) {
        if matches!(letter, '{' | '[') {
            self.nesting.push(letter);
        } else if matches!(letter, '}' | ']') {
            self.is_done = self.nesting.pop().is_none() || self.nesting.is_empty();
        }
    }

    fn quoted(
        &mut self,
        quote: &Pattern,
        input: ReplyInput,
        json: &mut String,
    ) -> Result<usize, NeedMoreInput> {
        if let Some(length) = quote.at(input)? {
            json.push('"');
            self.state = match self.state {
                ArgumentState::String => ArgumentState::Structure,
                _ => ArgumentState::String,
            };
            return Ok(length);
        }
        match (&self.state, input.char_at(0)?) {
            (ArgumentState::String, letter) => push_escaped(letter, json),
            (ArgumentState::Key, Some(letter)) if letter.is_whitespace() => {}
            (ArgumentState::Key, Some(letter)) if letter != '}' => {
                let length = key_length(input)?;
                *json += &Value::from(input.text(length).trim()).to_string();
                self.state = ArgumentState::Structure;
                return Ok(length);
            }
            (_, Some(letter)) => {
                self.nest(letter);
                let is_before_key = "{,".contains(letter) && self.nesting.last() == Some(&'{');
                self.state = if is_before_key {
                    ArgumentState::Key
                } else {
                    ArgumentState::Structure
                };
                json.push(letter);
            }
            (_, None) => {}
        }
        Ok(1)
    }

    fn tagged(
        &mut self,
        tags: &Tags,
        types: &ArgumentTypes,
        input: ReplyInput,
        json: &mut String,
    ) -> Result<usize, NeedMoreInput> {
        if let Nested::Elements(item) = &tags.nested {
            let length = self.elements.step((tags, item), types, input, json)?;
            self.is_done = self.elements.is_done();
            return Ok(length);
        } else if matches!(self.state, ArgumentState::Structure) {
            return self.tagged_key(tags, types, input, json);
        }
        let Some(length) = self.end.at(input)? else {
            match &mut self.state {
                ArgumentState::Value { text, .. } => text.extend(input.char_at(0)?),
                _ => push_escaped(input.char_at(0)?, json),
            }
            return Ok(1);
        };
        match std::mem::take(&mut self.state) {
            ArgumentState::Value { key, text } => *json += &typed(tags, types, &key, &text),
            _ => json.push('"'),
        }
        Ok(length)
    }

    fn tagged_key(
        &mut self,
        tags: &Tags,
        types: &ArgumentTypes,
        input: ReplyInput,
        json: &mut String,
    ) -> Result<usize, NeedMoreInput> {
        let Some(opening) = tags.opening(input)? else {
            *json += if self.nesting.is_empty() { "{}" } else { "}" };
            self.is_done = true;
            return Ok(0);
        };
        let key = opening.key;
        self.end = tags.end.with_name(&key);
        *json += if self.nesting.is_empty() { "{" } else { ", " };
        *json += &format!("{}: ", Value::from(&*key));
        self.nesting = vec!['{'];
        self.state = match opening.is_text || types.is_text(&key) {
            true => {
                json.push('"');
                ArgumentState::String
            }
            false => {
                let text = String::new();
                ArgumentState::Value { key, text }
            }
        };
        Ok(opening.length)
    }
}

fn typed(tags: &Tags, types: &ArgumentTypes, key: &str, text: &str) -> String {
    let is_literal = tags.nested == Nested::Python && text.trim_start().starts_with(['[', '{']);
    let converted = is_literal.then(|| types.typed(key, &python_literal::to_json(text)));
    let converted = converted.filter(|json| !json.starts_with('"'));
    converted.unwrap_or_else(|| types.typed(key, text))
}

/// Returns the length of the unquoted key at the start of `input`.
fn key_length(input: ReplyInput) -> Result<usize, NeedMoreInput> {
    let mut length = 0;
    while length < MAX_KEY_LEN
        && input
            .get(length)?
            .is_some_and(|it| it.as_char() != Some(':'))
    {
        length += 1;
    }
    Ok(length)
}
