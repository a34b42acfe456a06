//! JSON's spelling of strings and keys.

use serde_json::Value;

use super::pattern::Spelling;
use super::strings::StringSchema;
use super::writer::Dialect;
use crate::grammar::lark::{Lark, literal};

/// One character of a string, in any of its spellings. A surrogate must be one of a pair.
const LETTER: &str = concat!(
    r#"[^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u([0-9a-ce-fA-CE-F][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}"#,
    r"|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})",
);

/// JSON with bounded separators, so that a model cannot generate endless whitespace.
pub struct Json {
    comma: &'static str,
    colon: &'static str,
    /// An expression for the blank space inside a bracket, unless there is none.
    padding: Option<&'static str>,
}

impl Json {
    /// With fixed separators, keys and punctuation are forced tokens.
    pub const SPACED: Self = Self {
        comma: r#"", ""#,
        colon: r#"": ""#,
        padding: None,
    };
    /// Some models learnt to write their calls with spaces, and some without.
    pub const SPACED_OR_COMPACT: Self = Self {
        comma: "/, ?/",
        colon: "/: ?/",
        padding: None,
    };
    /// Some models learnt to write each member on a line of its own.
    pub const INDENTED: Self = Self {
        comma: r"/,(\n {0,64}| )?/",
        colon: "/: ?/",
        padding: Some(r"(\n {0,64})?"),
    };
}

fn json_literal(text: &str) -> String {
    literal(&Value::from(text).to_string())
}

impl Dialect for Json {
    fn comma(&self) -> &str {
        self.comma
    }

    fn brackets(&self, pair @ [open, close]: [&str; 2]) -> [String; 2] {
        match self.padding {
            Some(blank) => [format!(r"/\{open}{blank}/"), format!(r"/{blank}\{close}/")],
            None => pair.map(literal),
        }
    }

    fn texts(&self, lark: &mut Lark, texts: &[&str]) -> String {
        lark.terminal(&Vec::from_iter(texts.iter().copied().map(json_literal)).join(" | "))
    }

    fn string(&self, lark: &mut Lark, string: &StringSchema) -> String {
        let free = |repeats: &str| format!(r#"/"({LETTER}){repeats}"/"#);
        let body = match string.has_patterns() {
            true => format!(r#""\"" {} "\"""#, string.terminal(Spelling::Json)),
            false => free(&string.length.repeats()),
        };
        match string.has_demands() {
            true => lark.terminal_with_fallback(&body, &free("*")),
            false => lark.terminal(&body),
        }
    }

    fn key(&self, name: &str) -> String {
        format!("{} {}", json_literal(name), self.colon)
    }

    fn other_key(&self, lark: &mut Lark, keys: &StringSchema) -> Option<String> {
        Some(format!("{} {}", self.string(lark, keys), self.colon))
    }
}
