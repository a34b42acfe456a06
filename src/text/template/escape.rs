//! Keeps the text of control tokens inside messages from becoming control tokens.
//!
//! Messages cannot be tokenized apart from the template: it trims and slices them, and merges cross
//! their edges. So such text passes through the template as its id between two marks, and is put
//! back once the prompt has been cut at the control tokens that the template wrote.

use crate::text::tokenizer::{Piece, Tokenizer};

/// A noncharacter, which Unicode sets aside for such uses. Doubled, it stands for itself.
const MARK: &str = "\u{FDD0}";

pub fn hide_control_tokens(tokenizer: &Tokenizer, content: &str) -> String {
    let hide = |piece| match piece {
        Piece::Token(id) => format!("{MARK}{id}{MARK}"),
        Piece::Text(text) => String::from_utf8_lossy(text).replace(MARK, &MARK.repeat(2)),
    };
    let pieces = tokenizer.split_at_control(content.as_bytes());
    pieces.into_iter().map(hide).collect()
}

pub fn split_and_restore(tokenizer: &Tokenizer, prompt: &str) -> Vec<Piece<Vec<u8>>> {
    let restore = |piece| match piece {
        Piece::Token(id) => Piece::Token(id),
        Piece::Text(text) => Piece::Text(restore(tokenizer, &String::from_utf8_lossy(text))),
    };
    let pieces = tokenizer.split_at_control(prompt.as_bytes());
    pieces.into_iter().map(restore).collect()
}

fn restore(tokenizer: &Tokenizer, text: &str) -> Vec<u8> {
    let mut restored = Vec::with_capacity(text.len());
    for (index, part) in text.split(MARK).enumerate() {
        let between_marks = index % 2 == 1;
        let hidden = match part {
            _ if !between_marks => None,
            "" => Some(MARK.as_bytes()),
            id => id.parse().ok().and_then(|id| tokenizer.spelling(id)),
        };
        restored.extend_from_slice(hidden.unwrap_or(part.as_bytes()));
    }
    restored
}
