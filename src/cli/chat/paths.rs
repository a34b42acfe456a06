//! Paths as people type them, and as terminals paste the files that are dropped on them.

use std::path::PathBuf;

use percent_encoding::percent_decode_str;

pub fn unquote(text: &str) -> &str {
    let inner = |quote: char| {
        let inner = text.strip_prefix(quote)?.strip_suffix(quote)?;
        (!inner.contains(quote)).then_some(inner)
    };
    inner('"').or_else(|| inner('\'')).unwrap_or(text)
}

/// Reads a path as a shell would: without its quotes, and with `~/` expanded.
pub fn path(typed: &str) -> PathBuf {
    let typed = unquote(typed);
    match (typed.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => typed.into(),
    }
}

/// Reads the paths of files that exist. A terminal quotes or escapes each for its shell, or pastes its
/// URL. A person types one as it is, even with spaces.
pub fn existing(typed: &str) -> Vec<PathBuf> {
    let read = |word: &str| match word.strip_prefix("file://") {
        Some(encoded) => {
            let encoded = encoded.strip_prefix("localhost").unwrap_or(encoded);
            PathBuf::from(&*percent_decode_str(encoded).decode_utf8_lossy())
        }
        None => path(word),
    };
    let literal = read(unquote(typed));
    // On Windows a backslash is no escape.
    let words = match cfg!(windows) {
        true => shlex::split(&typed.replace('\\', r"\\")),
        false => shlex::split(typed),
    };
    let words = Vec::from_iter(words.iter().flatten().map(|word| read(word)));
    match &words[..] {
        [first, rest @ ..] if !literal.exists() && (rest.is_empty() || first.exists()) => words,
        _ => vec![literal],
    }
}
