//! Derives the notation of a call's arguments.

use serde_json::{Value, json};

use super::lexemes::*;
use super::turn::Turns;
use super::{after_text, before_text, generalized, loosened};
use crate::chat::formats::{Arguments, Nested, TagFormat};
use crate::chat::pattern::{BLANK, ID, NAME};
use crate::chat::probe::{CallEncoding, KEYS, NAMES, VALUES};

const NUMBER: u32 = 7654321;

pub struct DerivedArguments {
    /// What stands between the tool's name and its arguments.
    pub after_name: String,
    pub arguments: Arguments,
    /// The pieces that end the arguments after a string, with blank space between them.
    ends: Vec<String>,
}

impl DerivedArguments {
    /// What follows the arguments in `call`, which has the one argument of the probes.
    pub fn after(&self, call: &str) -> Option<String> {
        let rest = generalized(after(call, VALUES[0])?);
        let mut ends = self.ends.iter();
        ends.try_fold(&*rest, |rest, end| skip(rest, end))
            .map(Into::into)
    }
}

/// `call` is what follows the name in a call with one argument, which is a string.
pub fn arguments(turns: &Turns, encoding: CallEncoding, call: &str) -> Option<DerivedArguments> {
    let to_key = generalized(before(call, KEYS[0])?);
    let to_value = between(call, KEYS[0], VALUES[0])?;
    let found = |after_name: &str, arguments, ends: &[&str]| DerivedArguments {
        after_name: after_name.into(),
        arguments,
        ends: ends.iter().map(|end| end.to_string()).collect(),
    };
    let json = || {
        let after_name = skip_back(to_key.strip_suffix('"')?, "{")?;
        (to_value.replace(' ', "") == "\":\"")
            .then(|| found(after_name, Arguments::Json, &["\"", "}"]))
    };
    let quoted = || {
        let (after_name, quote) = (skip_back(&to_key, "{")?, skip(to_value, ":")?.trim());
        let arguments = Arguments::Quoted(quote.into());
        (!quote.is_empty()).then(|| found(after_name, arguments, &[quote, "}"]))
    };
    let python = || {
        let quote = skip(to_value, "=")?.trim();
        (to_key.trim_end().ends_with('(') && ["'", "\""].contains(&quote))
            .then(|| found(&to_key, Arguments::Python, &[quote, ")"]))
    };
    let tags = || {
        let render = |arguments: Value| {
            let turn = turns.render(encoding.calling(&[arguments]))?;
            Some(after(after(&turn, NAMES[0])?, KEYS[0])?.to_owned())
        };
        let (format, key, end) = tagged(&to_key, to_value, render)?;
        let after_name = &to_key[..to_key.len() - key.len()];
        Some(found(after_name, Arguments::Tagged(format), &[&end]))
    };
    let derived = json().or_else(quoted).or_else(python).or_else(tags)?;
    derived.after(call).map(|_| derived)
}

/// Returns the format, and its `key` and `end` as they are rendered. `render` gives what follows
/// the first key in a call with the given arguments.
fn tagged(
    to_key: &str,
    to_value: &str,
    render: impl Fn(Value) -> Option<String>,
) -> Option<(TagFormat, String, String)> {
    let two = render(json!({KEYS[0]: VALUES[0], KEYS[1]: VALUES[1]}))?;
    let gap = generalized(between(&two, VALUES[0], KEYS[1])?);
    // The name's tag and the value's may end alike.
    let key = common_suffix(to_key, &gap).trim_start_matches(['>', '"']);
    let end = &gap[..gap.len() - key.len()];
    if [key, to_value, end].into_iter().any(is_blank) {
        return None;
    }
    let mut format = TagFormat {
        key: match key.starts_with(char::is_whitespace) {
            true => loosened(key, false),
            false => format!("{BLANK}{}", loosened(key, false)),
        },
        text: before_text(to_value),
        json: before_text(to_value),
        end: after_text(end),
        nested: Nested::Json,
    };

    let with_value = |value: Value| render(json!({KEYS[0]: value})).unwrap_or_default();
    let (number, array) = (with_value(NUMBER.into()), with_value(json!([VALUES[0]])));
    // Quotes around a string would have been taken for parts of the markers. A number has none.
    if after(&number, &NUMBER.to_string()).is_some_and(|it| skip(&generalized(it), end).is_none()) {
        return None;
    }
    let to_item = before(&array, VALUES[0]).unwrap_or_default();
    let item = skip(to_item, to_value).and_then(|rest| skip_back(skip(rest, key)?, to_value));
    let to_array = to_item
        .strip_suffix(['"', '\''])
        .and_then(|it| skip_back(it, "["));
    if let Some(item) = item.filter(|_| end.contains(NAME)) {
        format.nested = Nested::Elements(item.into());
    } else if to_item.ends_with('\'') {
        format.nested = Nested::Python;
    }
    if let Some(to_number) = before(&number, &NUMBER.to_string()).filter(|it| !is_blank(it)) {
        format.json = match to_array.filter(|to_array| *to_array != to_number) {
            // The marker names the value's type.
            Some(to_array) => {
                let head = common_prefix(to_number, to_array);
                let tail = common_suffix(&to_number[head.len()..], to_array);
                before_text(&format!("{head}{ID}{tail}"))
            }
            None => before_text(to_number),
        };
    }

    // A string with markup in it may be wrapped, as in a CDATA section.
    let markup = format!("{}<\n{}", VALUES[0], VALUES[1]);
    let wrapped = generalized(&with_value(markup.as_str().into()));
    if let Some((open, rest)) = wrapped.split_once(&markup)
        && let Some(close) = before(rest, end).filter(|close| !is_blank(close))
        && open.len() > to_value.len()
    {
        format.text.push(open.into());
        format.end.push(format!("{close}{end}"));
    }
    Some((format, key.into(), end.into()))
}
