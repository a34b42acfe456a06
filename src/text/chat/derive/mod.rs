//! Learns how a model writes reasoning and tool calls from how its template renders them. It
//! renders turns that differ in one part, and takes the text between the parts for the markers. The
//! idea is that of llama.cpp's autoparser.

mod arguments;
mod calls;
mod lexemes;
mod turn;

use super::pattern::{BLANK, ID, LINE_BREAK, NAME};
use super::probe::{IDS, KEYS, NAMES};
use lexemes::{is_blank, is_tag, lexemes};

pub use calls::calls;
pub use turn::Turns;

/// Puts placeholders where `text` has a probe's name, key or id, or a call's number.
fn generalized(text: &str) -> String {
    let mut text = text.to_owned();
    for (probes, placeholder) in [(IDS, ID), (NAMES, NAME), (KEYS, NAME)] {
        for probe in probes {
            text = text.replace(probe, &placeholder.to_string());
        }
    }
    let id = ID.to_string();
    let general = |lexeme| match lexeme {
        "0" | "1" | "2" => &id,
        other => other,
    };
    lexemes(&text).into_iter().map(general).collect()
}

/// Allows blank space between two tags, and with `is_json` around JSON's punctuation too, since
/// models do not keep to their template's spacing.
fn loosened(text: &str, is_json: bool) -> String {
    let (mut loose, mut previous) = (String::new(), "");
    for lexeme in lexemes(text) {
        let is_sign =
            |lexeme: &str, signs: &str| is_json && lexeme.len() == 1 && signs.contains(lexeme);
        let has_gap = is_tag(previous) && is_tag(lexeme)
            || is_sign(lexeme, "{}[],:")
            || is_sign(previous, "{[,:");
        if has_gap && !is_blank(previous) && !is_blank(lexeme) {
            loose.push(BLANK);
        }
        loose += lexeme;
        previous = lexeme;
    }
    loose
}

/// The spellings of a marker that free text follows. Its last line break is a part of it, and any
/// further blank space is a part of the text.
fn before_text(marker: &str) -> Vec<String> {
    let bare = loosened(marker.trim_end(), false);
    let exact = format!("{bare}{LINE_BREAK}");
    match marker.ends_with('\n') {
        // Without the line break, a word could be the beginning of a longer one.
        true if bare.ends_with(char::is_alphanumeric) => vec![exact],
        true => vec![exact, bare],
        false => vec![bare],
    }
}

/// The spellings of a marker that follows free text.
fn after_text(marker: &str) -> Vec<String> {
    let bare = loosened(marker.trim(), false);
    match marker.starts_with('\n') {
        true => vec![format!("{LINE_BREAK}{bare}"), bare],
        false => vec![bare],
    }
}

fn add(spellings: &mut Vec<String>, spelling: String) {
    if !spellings.contains(&spelling) {
        spellings.push(spelling);
    }
}
