//! JSON's spelling of strings and keys.

use serde_json::Value;

use super::pattern::Spelling;
use super::strings::{JSON_LETTER, StringSchema};
use super::writer::Dialect;
use crate::grammar::lark::{Lark, literal};

/// The blank space beside a sign. It is bounded, so that a model cannot generate it endlessly, and
/// has room for a line break and deep indentation.
pub const BLANK: &str = r"[ \t\r\n]{0,100}";
/// Any escape in a string. A surrogate must be one of a pair.
pub const ESCAPE: &str = concat!(
    r#"\\["\\\/bfnrt]|\\u([0-9a-ce-fA-CE-F][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}"#,
    r"|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})",
);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Json {
    /// With one space after each separator, keys and punctuation are forced tokens.
    Fixed,
    /// Blank space and escapes are as the model learnt them.
    Flexible,
}

impl Json {
    fn separator(self, lark: &mut Lark, sign: char) -> String {
        match self {
            Self::Fixed => format!(r#""{sign} ""#),
            Self::Flexible => lark.terminal(&format!("/{BLANK}{sign}{BLANK}/")),
        }
    }

    pub fn colon(self, lark: &mut Lark) -> String {
        self.separator(lark, ':')
    }

    /// The alternative spellings of a string: the usual one, and the one that has only ASCII.
    fn spellings(self, text: &str) -> String {
        let usual = Value::from(text).to_string();
        if self == Self::Fixed || usual.is_ascii() {
            return literal(&usual);
        }
        let escape = |unit: u16| match u8::try_from(unit) {
            Ok(byte @ ..0x80) => char::from(byte).into(),
            _ => format!(r"\u{unit:04x}"),
        };
        let ascii = String::from_iter(usual.encode_utf16().map(escape));
        format!("({} | {})", literal(&usual), literal(&ascii))
    }
}

impl Dialect for Json {
    fn comma(&self, lark: &mut Lark) -> String {
        self.separator(lark, ',')
    }

    fn brackets(&self, lark: &mut Lark, pair @ [open, close]: [&str; 2]) -> [String; 2] {
        match self {
            Self::Fixed => pair.map(literal),
            Self::Flexible => [format!(r"/\{open}{BLANK}/"), format!(r"/{BLANK}\{close}/")]
                .map(|it| lark.terminal(&it)),
        }
    }

    fn texts(&self, lark: &mut Lark, texts: &[&str]) -> String {
        lark.terminal(&Vec::from_iter(texts.iter().map(|it| self.spellings(it))).join(" | "))
    }

    fn string(&self, lark: &mut Lark, string: &StringSchema) -> String {
        let free = |repeats: &str| format!(r#"/"([^"\\\x00-\x1f]|{ESCAPE}){repeats}"/"#);
        let body = match string.has_patterns() {
            true => format!(r#""\"" {} "\"""#, string.terminal(Spelling::Json)),
            false => free(&string.length.repeats()),
        };
        match string.has_demands() {
            true => lark.terminal_with_fallback(&body, &free("*")),
            false => lark.terminal(&body),
        }
    }

    fn key(&self, lark: &mut Lark, name: &str) -> String {
        format!("{} {}", self.spellings(name), self.colon(lark))
    }

    fn other_key(&self, lark: &mut Lark, keys: &StringSchema) -> Option<String> {
        let is_unlisted = matches!(&keys.excluded[..], [listed] if listed.is_ascii_list);
        let key = if *self == Self::Flexible && is_unlisted && !keys.has_demands() {
            // An escape is allowed unless it could disguise a listed key.
            let letter = format!(r"/{JSON_LETTER}/ | (/{ESCAPE}/ & ~/\\u00[0-7][0-9a-fA-F]/)");
            let letter = lark.terminal(&letter);
            let exclusions = keys.exclusions(Spelling::Json);
            lark.terminal(&format!(r#""\"" ({letter}*{exclusions}) "\"""#))
        } else {
            self.string(lark, keys)
        };
        Some(format!("{key} {}", self.colon(lark)))
    }
}
