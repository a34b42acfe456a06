//! Derives the markers around tool calls.

use super::arguments::{DerivedArguments, arguments};
use super::lexemes::*;
use super::turn::Turns;
use super::{add, before_text, generalized, loosened};
use crate::chat::formats::{Arguments, ToolCallFormat};
use crate::chat::pattern::{BLANK, COMMIT, ID, LINE_BREAK, written};
use crate::chat::probe::{CallEncoding, EOS, NAMES, TEXT, VALUES};

const MAX_CLOSERS: usize = 3;

/// Returns `None` if the template renders no call, or one in a notation that Kiln cannot read.
/// Markers of the answer that only show beside a call are added to `turns`.
pub fn calls(turns: &mut Turns, encoding: CallEncoding) -> Option<ToolCallFormat> {
    let one = turns.render(encoding.message(1))?;
    let (lead, rest) = one.split_once(NAMES[0])?;
    let derived = arguments(turns, encoding, rest)?;
    let is_json = matches!(derived.arguments, Arguments::Json | Arguments::Python);
    let spaced = |text: &str| match text.trim() {
        "" => String::new(),
        bare if bare.len() < text.trim_end().len() => loosened(text.trim_end(), is_json),
        bare => format!("{BLANK}{}", loosened(bare, is_json)),
    };

    let two = turns.render(encoding.message(2)).unwrap_or_default();
    let (mut format, only_tail) = (ToolCallFormat::default(), derived.after(rest)?);
    let (gap, tail) = match gap_and_tail(&two, &derived) {
        Some((gap, tail)) => (Some(gap), tail),
        None => (None, only_tail.clone()),
    };
    let (own, ending) = turns.split_ending(&tail);
    let shared = gap.as_deref().map_or(own, |gap| common_prefix(own, gap));
    let shared = shared.trim_end();
    format.after_arguments = with_optional_id(spaced(shared));
    format.next = Vec::from_iter(gap.map(|gap| {
        let next = &gap[shared.len()..];
        // A model may put a space after the comma between calls, though its template has none.
        let blank = String::from_iter(next.ends_with(',').then_some(BLANK));
        spaced(next) + &next[next.trim_end().len()..] + &blank
    }));
    format.close = vec![spaced(&own[shared.len()..])];
    // A template does not show which of the turn's last tags ends generation.
    let whole = &tail[shared.len()..own.len() + ending.len()];
    for close in prefixes_between_tags(whole).into_iter().take(MAX_CLOSERS) {
        add(&mut format.close, spaced(close));
    }
    // Some templates close a list of calls only if it has several.
    if is_blank(&only_tail[common_prefix(&only_tail, shared).len()..]) {
        add(&mut format.close, String::new());
    }

    let blank = if is_json {
        BLANK.to_string()
    } else {
        String::new()
    };
    format.after_name = match derived.after_name.trim() {
        "" if !is_json => vec![String::new()],
        // Without the line break, a name could be the beginning of a longer one.
        "" if derived.after_name.ends_with('\n') => vec![LINE_BREAK.into()],
        _ if is_json => with_optional_id(loosened(&derived.after_name, true) + &blank),
        _ => with_optional_id(loosened(derived.after_name.trim_end(), false)),
    };
    format.arguments = derived.arguments;
    add_starts(&mut format, turns, encoding, &generalized(lead), is_json);
    Some(format.with_variants())
}

/// What stands between two calls, and after the second.
fn gap_and_tail(two: &str, derived: &DerivedArguments) -> Option<(String, String)> {
    let (first, second) = after(two, NAMES[0])?.split_once(NAMES[1])?;
    let gap = derived.after(first).filter(|gap| !gap.contains(EOS))?;
    second
        .contains(VALUES[0])
        .then_some((gap, derived.after(second)?))
}

/// Adds the markers that begin the first call, which has `lead` before its name in a turn with no
/// text.
fn add_starts(
    format: &mut ToolCallFormat,
    turns: &mut Turns,
    encoding: CallEncoding,
    lead: &str,
    is_json: bool,
) {
    let answer = turns
        .format
        .answer
        .first()
        .map(|answer| written(answer, 0, ""));
    let answer = answer.unwrap_or_default();
    // The turn may begin with an empty answer.
    let mut start = skip(lead, &answer)
        .filter(|_| has_tag(&answer))
        .unwrap_or(lead);
    let closer = turns
        .format
        .pause
        .iter()
        .filter_map(|pause| skip(start, pause));
    start = closer.min_by_key(|rest| rest.len()).unwrap_or(start);

    let is_bare = !has_tag(start) && (is_blank(start) || start.trim().starts_with(['{', '[']));
    let is_like_answer = !is_blank(common_prefix(start.trim_start(), answer.trim_start()));
    if is_bare || is_like_answer {
        // Such text counts as a call only once it has named a tool.
        format
            .leading
            .push(loosened(start.trim_start_matches('\n'), is_json));
    } else {
        format.first.push(committed(start.trim_start(), is_json));
    }
    if start != lead {
        format.leading.push(committed(lead.trim_start(), is_json));
    }

    let mut message = encoding.message(1);
    message["content"] = TEXT.into();
    let turn = turns.render(message).unwrap_or_default();
    let Some((opener, rest)) = before(&turn, NAMES[0]).and_then(|it| it.split_once(TEXT)) else {
        return;
    };
    if has_tag(opener) && !answer.is_empty() {
        let spellings = before_text(opener.trim_start_matches('\n'));
        spellings
            .into_iter()
            .for_each(|it| add(&mut turns.format.answer, it));
    }
    let rest = generalized(rest);
    match skip_back(&rest, start).map(str::trim) {
        Some("") => {}
        Some(pause) if has_tag(pause) && !pause.contains(EOS) => {
            add(&mut turns.format.pause, pause.into())
        }
        _ if is_blank(&rest) || rest.contains(EOS) => {}
        _ => add(&mut format.first, loosened(rest.trim_start(), is_json)),
    }
}

/// Marks where text can only be a call: at the brace that opens it, or else before the name.
fn committed(start: &str, is_json: bool) -> String {
    let mut start = loosened(start, is_json);
    let is_loose = |letter: char| letter.is_whitespace() || letter == BLANK || letter == ID;
    let mut end = start.trim_end_matches(is_loose).len();
    // The lexer stops at the first marker that matches, and that must not be a variant which lacks
    // the outer tag and commits to nothing.
    end -= usize::from(has_tag(&start) && start[..end].ends_with('='));
    let brace = start.find('{').filter(|&at| has_tag(&start[..at]));
    start.insert(brace.map_or(end, |at| at + 1), COMMIT);
    start
}

/// Adds the spelling without the call's id, which a template needs to pair a result with its call,
/// and which a model may leave out.
fn with_optional_id(marker: String) -> Vec<String> {
    let without = marker
        .split_once(ID)
        .and_then(|(head, rest)| match rest.strip_prefix('"') {
            Some(rest) => Some(format!("{}{rest}", &head[..head.rfind(',')?])),
            None => {
                let tag = lexemes(head).pop().filter(|last| is_tag(last))?;
                has_tag(rest).then(|| format!("{}{rest}", &head[..head.len() - tag.len()]))
            }
        });
    without.into_iter().chain([marker]).collect()
}
