//! Go's types for the values of a template.
//!
//! The crate has only lists and maps, where Go has structs and named types that print and marshal
//! in ways of their own. So each such value is registered here, under its address.

use std::collections::HashMap;
use std::sync::Arc;

use gotmpl::Value;
use serde_json::{Map, Value as Json};

#[derive(Default)]
pub struct Types(HashMap<usize, Typed>);

struct Typed {
    /// This keeps the address from being used again.
    _value: Value,
    json: Json,
    printing: Printing,
}

#[derive(Clone)]
pub enum Printing {
    /// As its JSON.
    Json,
    /// As these fields, between braces.
    Fields(Vec<&'static str>),
    Text(String),
}

/// A field of a struct: its name in Go, its key in JSON, and its value. A key that ends in `?` is
/// left out if the value is empty.
pub type Field = (&'static str, &'static str, Value);

fn address(value: &Value) -> Option<usize> {
    match value {
        Value::List(items) => Some(Arc::as_ptr(items).addr()),
        Value::Map(fields) => Some(Arc::as_ptr(fields).addr()),
        _ => None,
    }
}

pub fn string(text: &Json) -> Value {
    Value::String(text.as_str().unwrap_or_default().into())
}

pub fn map<'a>(entries: impl IntoIterator<Item = (&'a str, Value)>) -> Value {
    let entries = entries.into_iter().map(|(key, value)| (key.into(), value));
    Value::Map(Arc::new(entries.collect()))
}

/// What Go reads from JSON into a variable of any type.
pub fn any(json: &Json) -> Value {
    match json {
        Json::Null => Value::Nil,
        Json::Bool(flag) => Value::Bool(*flag),
        Json::Number(number) => Value::Float(number.as_f64().unwrap_or_default()),
        Json::String(_) => string(json),
        Json::Array(items) => Value::List(items.iter().map(any).collect()),
        Json::Object(fields) => map(fields.iter().map(|(key, value)| (&**key, any(value)))),
    }
}

impl Types {
    pub fn register(&mut self, value: Value, json: Json, printing: Printing) -> Value {
        let typed = Typed {
            _value: value.clone(),
            json,
            printing,
        };
        self.0.extend(address(&value).map(|at| (at, typed)));
        value
    }

    /// Makes a value print as its JSON.
    pub fn printed_as_json(&mut self, value: Value) -> Value {
        let json = self.json(&value);
        self.register(value, json, Printing::Json)
    }

    pub fn structure<const N: usize>(&mut self, fields: [Field; N]) -> Value {
        let mut json = Map::new();
        for (_, key, value) in &fields {
            // An empty map is not `nil` in the fields that hold one.
            if value.is_truthy() || matches!(value, Value::Map(_)) || !key.ends_with('?') {
                json.insert(key.trim_end_matches('?').into(), self.json(value));
            }
        }
        let printing = Printing::Fields(fields.iter().map(|(name, ..)| *name).collect());
        let value = map(fields.map(|(name, _, value)| (name, value)));
        self.register(value, json.into(), printing)
    }

    fn of(&self, value: &Value) -> Option<&Typed> {
        self.0.get(&address(value)?)
    }

    pub fn json(&self, value: &Value) -> Json {
        match (self.of(value), value) {
            (Some(typed), _) => typed.json.clone(),
            (_, Value::Bool(flag)) => (*flag).into(),
            (_, Value::Int(number)) => (*number).into(),
            (_, &Value::Float(number)) if number as i64 as f64 == number => (number as i64).into(),
            (_, Value::Float(number)) => (*number).into(),
            (_, Value::String(text)) => Json::from(&**text),
            (_, Value::List(items)) => items.iter().map(|item| self.json(item)).collect(),
            (_, Value::Map(fields)) => (fields.iter())
                .map(|(key, value)| (&**key, self.json(value)))
                .collect(),
            _ => Json::Null,
        }
    }

    /// The text of `json.Marshal`, which also escapes what HTML and JavaScript would misread.
    pub fn json_text(&self, value: &Value) -> String {
        let mut text = String::new();
        for letter in self.json(value).to_string().chars() {
            match letter {
                '<' | '>' | '&' | '\u{2028}' | '\u{2029}' => {
                    text += &format!("\\u{:04x}", u32::from(letter))
                }
                _ => text.push(letter),
            }
        }
        text
    }

    /// The text of the verb `%v`.
    pub fn text(&self, value: &Value) -> String {
        let joined = |texts: Vec<String>| texts.join(" ");
        match (self.of(value).map(|typed| &typed.printing), value) {
            (Some(Printing::Json), _) => self.json_text(value),
            (Some(Printing::Text(text)), _) => text.clone(),
            (Some(Printing::Fields(names)), _) => {
                let fields = names.iter().filter_map(|name| value.field(name));
                format!("{{{}}}", joined(fields.map(|it| self.text(it)).collect()))
            }
            (_, Value::List(items)) => {
                format!(
                    "[{}]",
                    joined(items.iter().map(|it| self.text(it)).collect())
                )
            }
            (_, Value::Map(fields)) => {
                let entry = |(key, value)| format!("{key}:{}", self.text(value));
                format!("map[{}]", joined(fields.iter().map(entry).collect()))
            }
            (_, Value::Float(number)) => float_text(*number),
            _ => value.to_string(),
        }
    }
}

/// The shortest form of `%g`.
fn float_text(number: f64) -> String {
    let scientific = format!("{number:e}");
    let (digits, exponent) = scientific.split_once('e').unwrap_or_default();
    match exponent.parse::<i32>() {
        Ok(exponent @ (..-4 | 6..)) => format!("{digits}e{exponent:+03}"),
        _ => number.to_string(),
    }
}
