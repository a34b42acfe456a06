//! Keeps the text of control tokens inside messages from becoming control tokens.
//!
//! Messages cannot be tokenized apart from the template: it trims and slices them, and merges cross
//! their edges. So such text passes through the template as its id between two marks, and is put
//! back once the prompt has been cut at the control tokens that the template wrote.

use serde_json::Value;

use crate::tokenizer::{TextOrToken, Tokenizer};

/// A noncharacter, which Unicode sets aside for such uses. Doubled, it stands for itself.
pub const MARK: char = '\u{FDD0}';
/// Between two marks, this is an empty separator that is removed again after rendering.
const SEPARATOR: &str = "x";

/// Text that a template sees, and that is gone from the prompt.
pub fn separator() -> String {
    format!("{MARK}{SEPARATOR}{MARK}")
}

#[derive(Clone, Copy)]
pub struct ControlEscaper<'a> {
    tokenizer: &'a Tokenizer,
    /// The characters that get a separator on both sides.
    edges: &'a [char],
}

impl<'a> ControlEscaper<'a> {
    /// Escapes whole control tokens.
    pub fn usual(tokenizer: &'a Tokenizer) -> Self {
        let edges = &[];
        Self { tokenizer, edges }
    }

    /// Also isolates the characters that begin or end a control token, so that no slicing and
    /// joining in the template can spell one.
    pub fn strict(tokenizer: &'a Tokenizer) -> Self {
        let edges = tokenizer.control_edges();
        Self { tokenizer, edges }
    }

    pub fn text(self, text: &str) -> String {
        let mut hidden = String::with_capacity(text.len());
        let separator = separator();
        for piece in self.tokenizer.split_at_control(text.as_bytes()) {
            let text = match piece {
                TextOrToken::Text(text) => String::from_utf8_lossy(text),
                TextOrToken::Token(id) => {
                    hidden += &format!("{MARK}{id}{MARK}");
                    continue;
                }
            };
            for letter in text.chars() {
                match letter {
                    MARK => hidden.extend([MARK; 2]),
                    _ if self.edges.contains(&letter) => {
                        hidden += &format!("{separator}{letter}{separator}")
                    }
                    _ => hidden.push(letter),
                }
            }
        }
        hidden
    }

    /// Escapes every string and key.
    pub fn json(self, json: &Value) -> Value {
        match json {
            Value::String(text) => self.text(text).into(),
            Value::Array(items) => items.iter().map(|item| self.json(item)).collect(),
            Value::Object(map) => (map.iter().map(|(k, v)| (self.text(k), self.json(v)))).collect(),
            other => other.clone(),
        }
    }
}

/// A numbered place in a message, which can be found again in the rendered prompt. Users' text
/// cannot spell one, since its marks are doubled.
#[derive(Clone, Copy)]
pub enum Bookmark {
    /// Text has to be put back near here.
    Text,
    /// The prompt has to be cut here.
    Cut,
}

impl Bookmark {
    fn letter(self) -> char {
        match self {
            Self::Text => 't',
            Self::Cut => 'c',
        }
    }

    pub fn spelling(self, number: usize) -> String {
        format!("{MARK}{}{number}{MARK}", self.letter())
    }

    /// Returns `prompt` without bookmarks of this kind, and the number and the offset of each.
    pub fn take_from(self, prompt: &str) -> (String, Vec<(usize, usize)>) {
        let (mut text, mut places) = (String::with_capacity(prompt.len()), Vec::new());
        for (index, part) in prompt.split(MARK).enumerate() {
            let number = part
                .strip_prefix(self.letter())
                .and_then(|it| it.parse().ok());
            match (index % 2 == 1, number) {
                (false, _) => text += part,
                (true, Some(number)) => places.push((number, text.len())),
                (true, None) => text += &format!("{MARK}{part}{MARK}"),
            }
        }
        (text, places)
    }
}

/// The control tokens that a template wrote.
pub fn control_tokens(tokenizer: &Tokenizer, prompt: &str) -> Vec<u32> {
    let id = |piece| match piece {
        TextOrToken::Token(id) => Some(id),
        TextOrToken::Text(_) => None,
    };
    let pieces = tokenizer.split_at_control(prompt.as_bytes());
    pieces.into_iter().filter_map(id).collect()
}

/// Splits a prompt at the control tokens that the template wrote, and unescapes the text between
/// them.
pub fn unescape(tokenizer: &Tokenizer, prompt: &str) -> Vec<TextOrToken<Vec<u8>>> {
    let restore = |piece| match piece {
        TextOrToken::Token(id) => TextOrToken::Token(id),
        TextOrToken::Text(text) => {
            TextOrToken::Text(restore(tokenizer, &String::from_utf8_lossy(text)))
        }
    };
    let pieces = tokenizer.split_at_control(prompt.as_bytes());
    pieces.into_iter().map(restore).collect()
}

fn restore(tokenizer: &Tokenizer, text: &str) -> Vec<u8> {
    let (mut restored, mark) = (Vec::with_capacity(text.len()), MARK.to_string());
    for (index, part) in text.split(MARK).enumerate() {
        let between_marks = index % 2 == 1;
        let hidden = match part {
            _ if !between_marks => None,
            "" => Some(mark.as_bytes()),
            SEPARATOR => Some(&[][..]),
            id => id.parse().ok().and_then(|id| tokenizer.spelling(id)),
        };
        restored.extend_from_slice(hidden.unwrap_or(part.as_bytes()));
    }
    restored
}
