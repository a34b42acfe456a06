//! The grammar of Python's keyword arguments and literals.

use serde_json::Value;

use super::argument_grammar::{bare_key, blank, signed_key};
use super::lark::{Lark, either};
use crate::grammar::lark::literal;
use crate::grammar::schema::{
    BLANK, Dialect, ESCAPE, Json, KeyOrder, Schema, Spelling, StringSchema, Writer, members,
};

const JSON: Json = Json::Flexible;
/// The signs that end an unquoted key.
const SIGNS: &str = "=()[]{},:'\"";

/// Returns an expression for the arguments, and the parenthesis that closes them.
pub fn arguments(lark: &mut Lark, schema: &Schema) -> String {
    let mut writer = Writer::new(schema, &Python, KeyOrder::Any);
    let key = |name: &str| {
        let is_bare =
            !name.is_empty() && !name.contains(|it: char| it.is_whitespace() || SIGNS.contains(it));
        match is_bare {
            true => literal(name),
            false => literal(&Value::from(name).to_string()),
        }
    };
    let (comma, mut options) = (Python.comma(lark), Vec::new());
    for object in schema.objects() {
        let members = members(
            lark,
            (schema, object),
            |lark, name| signed_key(lark, &key(name), '='),
            |lark, keys| bare_key(lark, keys, SIGNS).map(|key| signed_key(lark, &key, '=')),
            |lark, _, node| writer.value(lark, node),
        );
        options.push(members.in_any_order(lark, &comma));
    }
    let [_, close] = Python.brackets(lark, ["(", ")"]);
    format!("{} {} {close}", blank(lark), either(options))
}

/// JSON, or its spelling in Python. Templates mix the two, and so do their models.
pub struct Python;

/// A string in single quotes, if it needs no escapes there.
fn single_quoted(text: &str) -> Option<String> {
    let is_special = |letter: char| letter.is_control() || "'\\".contains(letter);
    (!text.contains(is_special)).then(|| literal(&format!("'{text}'")))
}

fn single_quoted_string(lark: &mut Lark, string: &StringSchema) -> String {
    let inside = match string.has_patterns() {
        true => format!(r"({} & /[^'\\]*/)", string.terminal(Spelling::Bare)),
        false => format!(
            r"/([^'\\]|\\'|\\x[0-9a-fA-F]{{2}}|{ESCAPE}){}/",
            string.length.repeats()
        ),
    };
    lark.terminal(&format!(r#""'" {inside} "'""#))
}

impl Dialect for Python {
    fn comma(&self, lark: &mut Lark) -> String {
        JSON.comma(lark)
    }

    fn brackets(&self, lark: &mut Lark, [open, close]: [&str; 2]) -> [String; 2] {
        [
            format!(r"/\{open}{BLANK}/"),
            format!(r"/{BLANK}(,{BLANK})?\{close}/"),
        ]
        .map(|it| lark.terminal(&it))
    }

    fn texts(&self, lark: &mut Lark, texts: &[&str]) -> String {
        let mut options = vec![JSON.texts(lark, texts)];
        options.extend(texts.iter().copied().filter_map(single_quoted));
        lark.terminal(&options.join(" | "))
    }

    fn string(&self, lark: &mut Lark, string: &StringSchema) -> String {
        let (double, single) = (
            JSON.string(lark, string),
            single_quoted_string(lark, string),
        );
        lark.terminal(&format!("{double} | {single}"))
    }

    fn key(&self, lark: &mut Lark, name: &str) -> String {
        let single = single_quoted(name).map(|key| format!("{key} {}", JSON.colon(lark)));
        either([JSON.key(lark, name)].into_iter().chain(single))
    }

    fn other_key(&self, lark: &mut Lark, keys: &StringSchema) -> Option<String> {
        let single = format!("{} {}", single_quoted_string(lark, keys), JSON.colon(lark));
        Some(either(
            JSON.other_key(lark, keys).into_iter().chain([single]),
        ))
    }

    fn constant(&self, value: &Value) -> String {
        match value {
            Value::Null => "/null|None/".into(),
            Value::Bool(true) => "/[Tt]rue/".into(),
            Value::Bool(false) => "/[Ff]alse/".into(),
            number => JSON.constant(number),
        }
    }
}
