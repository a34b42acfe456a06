//! The grammar of Python's keyword arguments and literals.

use serde_json::Value;

use super::argument_grammar::bare_key;
use super::lark::{Lark, either};
use crate::grammar::lark::literal;
use crate::grammar::schema::{
    Dialect, Json, KeyOrder, Schema, Spelling, StringSchema, Writer, members,
};

const JSON: Json = Json::SPACED_OR_COMPACT;
/// The signs that end an unquoted key.
const SIGNS: &str = "=()[]{},:'\"";

/// Returns an expression for the arguments, and the parenthesis that closes them.
pub fn arguments(lark: &mut Lark, schema: &Schema) -> String {
    let mut writer = Writer::new(schema, &Python, KeyOrder::Any);
    let key = |name: &str| {
        let is_bare =
            !name.is_empty() && !name.contains(|it: char| it.is_whitespace() || SIGNS.contains(it));
        literal(&if is_bare {
            name.into()
        } else {
            Value::from(name).to_string()
        })
    };
    let mut options = Vec::new();
    for object in schema.objects() {
        let members = members(
            lark,
            (schema, object),
            |_, name| format!(r#"{} "=""#, key(name)),
            |lark, keys| Some(format!(r#"{} "=""#, bare_key(lark, keys, SIGNS)?)),
            |lark, _, node| writer.value(lark, node),
        );
        options.push(members.in_any_order(lark, Python.comma()));
    }
    format!(r#"{} ")""#, either(options))
}

/// JSON, or its spelling in Python. Templates mix the two, and so do their models.
pub struct Python;

/// A string in single quotes, if it needs no escapes there.
fn single_quoted(text: &str) -> Option<String> {
    let is_special = |letter: char| letter.is_control() || "'\\".contains(letter);
    (!text.contains(is_special)).then(|| literal(&format!("'{text}'")))
}

impl Dialect for Python {
    fn comma(&self) -> &str {
        JSON.comma()
    }

    fn texts(&self, lark: &mut Lark, texts: &[&str]) -> String {
        let mut options = vec![JSON.texts(lark, texts)];
        options.extend(texts.iter().copied().filter_map(single_quoted));
        lark.terminal(&options.join(" | "))
    }

    fn string(&self, lark: &mut Lark, string: &StringSchema) -> String {
        let inside = match string.has_patterns() {
            true => format!(r"({} & /[^'\\]*/)", string.terminal(Spelling::Bare)),
            false => format!(
                r#"/([^'\\]|\\['"\\nrt]|\\x[0-9a-f]{{2}}){}/"#,
                string.length.repeats()
            ),
        };
        let json = JSON.string(lark, string);
        lark.terminal(&format!(r#"{json} | "'" {inside} "'""#))
    }

    fn key(&self, name: &str) -> String {
        let single = single_quoted(name).map(|key| format!("{key} /: ?/"));
        either([JSON.key(name)].into_iter().chain(single))
    }

    fn other_key(&self, lark: &mut Lark, keys: &StringSchema) -> Option<String> {
        Some(format!("{} /: ?/", self.string(lark, keys)))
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
