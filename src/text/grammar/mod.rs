//! Grammars for constrained decoding, and their translation into llguidance's dialect of Lark.

pub(super) mod fallback;
mod gbnf;
pub(super) mod lark;
pub(super) mod members;
mod min_length;
#[cfg(test)]
pub(super) mod oracle;
pub(super) mod schema;

use kiln_base::{Error, Result};
use serde_json::Value;

use super::Tokenizer;

const MAX_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq)]
pub enum Grammar {
    /// A schema that is refused if a part of it cannot be enforced.
    JsonSchema(Value),
    /// A schema whose parts that cannot be enforced are passed over, each with a line in the log.
    LenientJsonSchema(Value),
    /// llama.cpp's notation.
    Gbnf(String),
    /// A regular expression that must match the whole text.
    Regex(String),
    Lark(String),
    /// Alternatives, each of which has a matcher of its own so that their terminals cannot
    /// conflict.
    AnyOf(Vec<Grammar>),
}

impl Grammar {
    /// Translates the grammar into Lark sources, at least one of which the text must match.
    pub fn alternatives(&self, tokenizer: &Tokenizer) -> Result<Vec<String>> {
        Ok(vec![match self {
            Self::Gbnf(source) | Self::Regex(source) if source.len() > MAX_BYTES => {
                let fault = "the grammar is longer than 1 MiB; shorten it";
                return Err(Error::Input(fault.into()));
            }
            Self::JsonSchema(schema) => schema::strict(schema)?,
            Self::LenientJsonSchema(schema) => schema::lenient(schema)?,
            Self::Gbnf(source) => gbnf::to_lark(source, tokenizer)?,
            Self::Regex(pattern) => format!("start: {}", checked_regex(pattern)?),
            Self::Lark(source) => source.clone(),
            Self::AnyOf(grammars) => {
                let sources = grammars.iter().map(|each| each.alternatives(tokenizer));
                return Ok(sources.collect::<Result<Vec<_>>>()?.concat());
            }
        }])
    }
}

/// Writes a regular expression as a Lark terminal. `\d` and `\w` are ASCII, as in JSON Schema.
fn regex(pattern: &str) -> String {
    format!("/(?:{})/", llguidance::regex_to_lark(pattern, "dw"))
}

/// Escapes a character for a regular expression, inside or outside a character class.
pub(super) fn escaped(letter: char) -> String {
    match letter.is_ascii_alphanumeric() {
        true => letter.into(),
        false => format!("\\x{{{:x}}}", u32::from(letter)),
    }
}

/// Returns the length in bytes of the shortest match, or 0 if the pattern is invalid.
fn shortest_match(pattern: &str) -> usize {
    let parsed = regex_automata::util::syntax::parse(pattern).ok();
    (parsed.and_then(|it| it.properties().minimum_len())).unwrap_or(0)
}

fn checked_regex(pattern: &str) -> Result<String> {
    if let Some(fault) = min_length::excess(shortest_match(pattern) as u64) {
        return Err(Error::Input(format!(
            "the regular expression {fault}; shorten it"
        )));
    }
    let Err(error) = regex_automata::util::syntax::parse(pattern) else {
        let bare = pattern.strip_prefix('^').unwrap_or(pattern);
        let bare = bare
            .strip_suffix('$')
            .filter(|rest| !rest.ends_with('\\'))
            .unwrap_or(bare);
        return Ok(regex(bare));
    };
    // The message draws the pattern, indented, with carets under the fault, and then names it.
    const INDENT: usize = 4;
    let message = error.to_string();
    let mut lines = message.lines().rev();
    let cause = lines
        .next()
        .unwrap_or_default()
        .trim_start_matches("error: ");
    let column = lines
        .next()
        .and_then(|carets| carets.find('^')?.checked_sub(INDENT));
    let place = column.map_or(String::new(), |column| format!(" at column {}", column + 1));
    Err(Error::Input(format!(
        "the regular expression is wrong{place}: {cause}; correct it"
    )))
}
