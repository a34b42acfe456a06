//! Compares rendered texts in units that a marker never ends within: tags, words and signs.

const MAX_TAG_BYTES: usize = 64;

/// The length of the tag that `text` begins with, such as `</think>` or `[TOOL_CALLS]`.
fn tag_length(text: &str) -> Option<usize> {
    let (is_inside, close, least): (fn(char) -> bool, _, _) = match text.chars().next()? {
        '<' => (|c| !c.is_whitespace() && !"<>".contains(c), '>', 2),
        '[' => (|c| c.is_ascii_uppercase() || "_/".contains(c), ']', 4),
        _ => return None,
    };
    let mut inside = text.char_indices().skip(1).take(MAX_TAG_BYTES);
    let (at, end) = inside.find(|&(_, letter)| !is_inside(letter))?;
    (end == close && at >= least).then_some(at + 1)
}

pub fn is_tag(lexeme: &str) -> bool {
    tag_length(lexeme) == Some(lexeme.len())
}

pub fn has_tag(text: &str) -> bool {
    lexemes(text).into_iter().any(is_tag)
}

pub fn lexemes(mut text: &str) -> Vec<&str> {
    let is_letter = |letter: char| letter.is_alphabetic() || letter == '_';
    let mut all = Vec::new();
    while let Some(first) = text.chars().next() {
        let length = match first {
            _ if is_letter(first) => text.find(|letter| !is_letter(letter)),
            '0'..='9' => text.find(|letter: char| !letter.is_ascii_digit()),
            _ => tag_length(text).or(Some(first.len_utf8())),
        };
        let (lexeme, rest) = text.split_at(length.unwrap_or(text.len()));
        all.push(lexeme);
        text = rest;
    }
    all
}

fn common_length<'a>(pairs: impl Iterator<Item = (&'a str, &'a str)>) -> usize {
    let common = pairs.take_while(|(a, b)| a == b);
    common.map(|(lexeme, _)| lexeme.len()).sum()
}

pub fn common_prefix<'a>(text: &'a str, other: &str) -> &'a str {
    &text[..common_length(lexemes(text).into_iter().zip(lexemes(other)))]
}

pub fn common_suffix<'a>(text: &'a str, other: &str) -> &'a str {
    let backwards = |text| lexemes(text).into_iter().rev();
    &text[text.len() - common_length(backwards(text).zip(backwards(other)))..]
}

/// The beginnings of `text` that end where one tag is followed by another, shortest first.
pub fn prefixes_between_tags(text: &str) -> Vec<&str> {
    let (mut prefixes, mut at, mut tag_end) = (Vec::new(), 0, None);
    for lexeme in lexemes(text) {
        at += lexeme.len();
        if is_tag(lexeme) {
            prefixes.extend(tag_end.replace(at).map(|end| &text[..end]));
        } else if !is_blank(lexeme) {
            tag_end = None;
        }
    }
    prefixes
}

pub fn is_blank(text: &str) -> bool {
    text.trim().is_empty()
}

pub fn before<'a>(text: &'a str, probe: &str) -> Option<&'a str> {
    Some(text.split_once(probe)?.0)
}

pub fn after<'a>(text: &'a str, probe: &str) -> Option<&'a str> {
    Some(text.split_once(probe)?.1)
}

pub fn between<'a>(text: &'a str, from: &str, to: &str) -> Option<&'a str> {
    before(after(text, from)?, to)
}

/// What follows `marker`, if `text` begins with it. Blank space around the marker does not count.
pub fn skip<'a>(text: &'a str, marker: &str) -> Option<&'a str> {
    match marker.trim() {
        "" => Some(text),
        marker => text.trim_start().strip_prefix(marker),
    }
}

/// What precedes `marker`, if `text` ends with it. Blank space around the marker does not count.
pub fn skip_back<'a>(text: &'a str, marker: &str) -> Option<&'a str> {
    text.trim_end().strip_suffix(marker.trim())
}
