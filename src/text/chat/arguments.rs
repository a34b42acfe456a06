//! Parses a tool call's arguments as they are streamed, and converts them to JSON.

use serde_json::Value;

use super::pattern::{NeedMoreInput, Pattern, ReplyInput};
use super::schema_variants::{property, variants};
use super::syntax::{Notation, Tags};

const MAX_KEY_LEN: usize = 256;

#[derive(Clone, Default)]
pub struct ArgumentParser {
    /// The brackets that are open.
    nesting: Vec<char>,
    state: ArgumentState,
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
            Notation::Tagged(tags) => self.tagged(tags, schema, input, json),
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
                let length = find(input, |rest| Ok(rest.char_at(0)? == Some(':')))?;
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
        let Some(length) = tags.end.at(input)? else {
            match &mut self.state {
                ArgumentState::Value { text, .. } => text.extend(input.char_at(0)?),
                _ => push_escaped(input.char_at(0)?, json),
            }
            return Ok(1);
        };
        match std::mem::take(&mut self.state) {
            ArgumentState::Value { key, text } => {
                *json += &typed(&text, property(schema, &key), schema)
            }
            _ => json.push('"'),
        }
        Ok(length)
    }

    fn tagged_key(
        &mut self,
        tags: &Tags,
        schema: &Value,
        input: ReplyInput,
        json: &mut String,
    ) -> Result<usize, NeedMoreInput> {
        let Some(before) = tags.key.at(input)? else {
            *json += if self.nesting.is_empty() { "{}" } else { "}" };
            self.is_done = true;
            return Ok(0);
        };
        let (input, opens) = (input.after(before), |at| {
            Ok((tags.text.at(at)?, tags.json.at(at)?))
        });
        let length = find(input, |rest| {
            Ok(tags.text.at(rest)?.or(tags.json.at(rest)?).is_some())
        })?;
        let (key, (as_text, as_json)) = (input.text(length), opens(input.after(length))?);

        *json += if self.nesting.is_empty() { "{" } else { ", " };
        *json += &format!("{}: ", Value::from(&*key));
        self.nesting = vec!['{'];
        let variants = variants(property(schema, &key), schema);
        self.state = match as_json.is_none() || variants.iter().all(|variant| variant.is_text()) {
            true => {
                json.push('"');
                ArgumentState::String
            }
            false => {
                let text = String::new();
                ArgumentState::Value { key, text }
            }
        };
        Ok(before + length + as_text.or(as_json).unwrap_or(0))
    }
}

/// Returns the length of the key at the start of `input`, which runs until `ends` holds.
fn find(
    input: ReplyInput,
    ends: impl Fn(ReplyInput) -> Result<bool, NeedMoreInput>,
) -> Result<usize, NeedMoreInput> {
    let mut length = 0;
    while length < MAX_KEY_LEN && input.get(length)?.is_some() && !ends(input.after(length))? {
        length += 1;
    }
    Ok(length)
}

fn push_escaped(letter: Option<char>, json: &mut String) {
    let quoted = Value::from(String::from_iter(letter)).to_string();
    *json += &quoted[1..quoted.len() - 1];
}

/// Converts an unquoted value to JSON. It is kept as it is if the schema allows its type, and
/// otherwise becomes a string.
fn typed(text: &str, schema: &Value, root: &Value) -> String {
    // Some templates print values as Python does, and their models learnt that.
    let spelt = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    let fits = |value: &Value| {
        !value.is_string()
            && variants(schema, root)
                .iter()
                .any(|variant| variant.fits(value))
    };
    match serde_json::from_str(spelt).ok().filter(fits) {
        Some(_) => spelt.into(),
        None => Value::from(text).to_string(),
    }
}
