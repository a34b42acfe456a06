//! Parses a tool call's arguments as they are streamed, and converts them to JSON.

use serde_json::Value;

use super::elements::ElementReader;
use super::formats::Nested;
use super::pattern::{MAX_KEY_LEN, Marker, NeedMoreInput, Pattern, ReplyInput};
use super::python_literal::{self, PythonReader, push_escaped};
use super::schema_variants::ArgumentTypes;
use super::syntax::{Notation, Tags};

#[derive(Clone, Default)]
pub struct ArgumentParser {
    /// The brackets that are open.
    nesting: Vec<char>,
    state: ArgumentState,
    types: ArgumentTypes,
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
            Notation::Json | Notation::IndentedJson => Ok(self.json(input.char_at(0)?, json)),
            Notation::Python => {
                let letter = input.char_at(0)?;
                self.is_done = letter.is_some_and(|it| self.python.push_argument(it, json));
                Ok(1)
            }
            Notation::Tagged(tags) => match &tags.nested {
                Nested::Elements(item) => {
                    let length = self.elements.step((tags, item), schema, input, json)?;
                    self.is_done = self.elements.is_done();
                    Ok(length)
                }
                _ => self.tagged(tags, schema, input, json),
            },
            Notation::Quoted(quote) => self.quoted(quote, input, json),
        }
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
        schema: &Value,
        input: ReplyInput,
        json: &mut String,
    ) -> Result<usize, NeedMoreInput> {
        if matches!(self.state, ArgumentState::Structure) {
            return self.tagged_key(tags, schema, input, json);
        }
        let Some(length) = self.end.at(input)? else {
            match &mut self.state {
                ArgumentState::Value { text, .. } => text.extend(input.char_at(0)?),
                _ => push_escaped(input.char_at(0)?, json),
            }
            return Ok(1);
        };
        match std::mem::take(&mut self.state) {
            ArgumentState::Value { key, text } => *json += &self.typed(tags, schema, &key, &text),
            _ => json.push('"'),
        }
        Ok(length)
    }

    fn typed(&mut self, tags: &Tags, schema: &Value, key: &str, text: &str) -> String {
        let is_literal = tags.nested == Nested::Python && text.starts_with(['[', '{']);
        let converted = is_literal.then(|| {
            self.types
                .typed(schema, key, &python_literal::to_json(text))
        });
        let converted = converted.filter(|json| !json.starts_with('"'));
        converted.unwrap_or_else(|| self.types.typed(schema, key, text))
    }

    fn tagged_key(
        &mut self,
        tags: &Tags,
        schema: &Value,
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
        self.state = match opening.is_text || self.types.is_text(schema, &key) {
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
