//! Parses a tool call's arguments as they are streamed, and converts them to JSON.

use serde_json::Value;

use super::pattern::{Input, More, Pattern};
use super::shape::{property, shapes};
use super::syntax::{Notation, Tags};

const LONGEST_KEY: usize = 256;

#[derive(Clone, Default)]
pub struct Reader {
    /// The brackets that are open.
    nesting: Vec<char>,
    within: Within,
    pub is_done: bool,
}

#[derive(Clone, Default)]
enum Within {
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

impl Reader {
    /// Consumes the start of `input`, appends its JSON form to `json`, and returns the length
    /// consumed.
    pub fn step(
        &mut self,
        notation: &Notation,
        schema: &Value,
        input: Input,
        json: &mut String,
    ) -> Result<usize, More> {
        match notation {
            Notation::Json => Ok(self.json(input.letter(0)?, json)),
            Notation::Tagged(tags) => self.tagged(tags, schema, input, json),
            Notation::Quoted(quote) => self.quoted(quote, input, json),
        }
    }

    fn json(&mut self, letter: Option<char>, json: &mut String) -> usize {
        let Some(letter) = letter else { return 1 };
        match (&self.within, letter) {
            (Within::String, '\\') => self.within = Within::Escape,
            (Within::String, '"') => self.within = Within::Structure,
            (Within::String | Within::Escape, _) | (_, '"') => self.within = Within::String,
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

    fn quoted(&mut self, quote: &Pattern, input: Input, json: &mut String) -> Result<usize, More> {
        if let Some(length) = quote.at(input)? {
            json.push('"');
            self.within = match self.within {
                Within::String => Within::Structure,
                _ => Within::String,
            };
            return Ok(length);
        }
        match (&self.within, input.letter(0)?) {
            (Within::String, letter) => push_escaped(letter, json),
            (Within::Key, Some(letter)) if letter != '}' => {
                let length = find(input, |rest| Ok(rest.letter(0)? == Some(':')))?;
                *json += &Value::from(input.text(length).trim()).to_string();
                self.within = Within::Structure;
                return Ok(length);
            }
            (_, Some(letter)) => {
                self.nest(letter);
                let is_before_key = "{,".contains(letter) && self.nesting.last() == Some(&'{');
                self.within = if is_before_key {
                    Within::Key
                } else {
                    Within::Structure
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
        input: Input,
        json: &mut String,
    ) -> Result<usize, More> {
        if matches!(self.within, Within::Structure) {
            return self.tagged_key(tags, schema, input, json);
        }
        let Some(length) = tags.end.at(input)? else {
            match &mut self.within {
                Within::Value { text, .. } => text.extend(input.letter(0)?),
                _ => push_escaped(input.letter(0)?, json),
            }
            return Ok(1);
        };
        match std::mem::take(&mut self.within) {
            Within::Value { key, text } => *json += &typed(&text, property(schema, &key), schema),
            _ => json.push('"'),
        }
        Ok(length)
    }

    fn tagged_key(
        &mut self,
        tags: &Tags,
        schema: &Value,
        input: Input,
        json: &mut String,
    ) -> Result<usize, More> {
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
        let shapes = shapes(property(schema, &key), schema);
        self.within = match as_json.is_none() || shapes.iter().all(|shape| shape.is_text()) {
            true => {
                json.push('"');
                Within::String
            }
            false => {
                let text = String::new();
                Within::Value { key, text }
            }
        };
        Ok(before + length + as_text.or(as_json).unwrap_or(0))
    }
}

/// Returns the length of the key at the start of `input`, which runs until `ends` holds.
fn find(input: Input, ends: impl Fn(Input) -> Result<bool, More>) -> Result<usize, More> {
    let mut length = 0;
    while length < LONGEST_KEY && input.get(length)?.is_some() && !ends(input.after(length))? {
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
        !value.is_string() && shapes(schema, root).iter().any(|shape| shape.fits(value))
    };
    match serde_json::from_str(spelt).ok().filter(fits) {
        Some(_) => spelt.into(),
        None => Value::from(text).to_string(),
    }
}
