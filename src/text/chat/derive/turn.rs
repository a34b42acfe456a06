//! Derives the markers around reasoning and the answer, and where an assistant's turn begins and
//! ends.

use serde_json::{Value, json};

use super::lexemes::*;
use super::{add, before_text};
use crate::chat::formats::TurnFormat;
use crate::chat::probe::{CallEncoding, EOS, NAMES, Probe, REASONING, TEXT, say};

/// Renders an assistant's turns, without what the prompt has already written of them.
pub struct Turns<'a> {
    pub probe: &'a Probe<'a>,
    pub format: TurnFormat,
    /// All that stands between the user's text and the assistant's own.
    header: String,
    /// What follows the text of an answer.
    ending: Option<String>,
}

impl<'a> Turns<'a> {
    /// `key` is where the template looks for a message's reasoning.
    pub fn derive(probe: &'a Probe<'a>, key: &str, encoding: Option<CallEncoding>) -> Self {
        let prompt = probe.after_question(&[], true).unwrap_or_default();
        let plain = probe.after_question(&[say("assistant", TEXT)], false);
        let reasoned = |mut message: Value| {
            message[key] = REASONING.into();
            let turn = probe.after_question(&[message], false);
            turn.filter(|turn| turn.contains(REASONING))
        };
        let parts = json!([
            {"type": "thinking", "thinking": REASONING}, {"type": "text", "text": TEXT},
        ]);
        let with_text = reasoned(say("assistant", TEXT)).or_else(|| {
            let turn = reasoned(json!({"role": "assistant", "content": parts}));
            // A template that knows no parts may print the whole list.
            turn.filter(|turn| !turn.contains("type'") && !turn.contains("type\""))
        });
        let with_call = encoding.and_then(|encoding| reasoned(encoding.message(1)));
        let samples = Samples {
            probe,
            prompt: &prompt,
            plain: plain.as_deref(),
            with_text: with_text.as_deref(),
            with_call: with_call.as_deref(),
        };
        let mut format = TurnFormat::default();
        let source = probe.template.source();
        if let Some((open, close)) = samples.tags().or_else(|| samples.opened_tags()) {
            format = format.with_tags((open.trim_start_matches('\n').trim_end(), close.trim()));
        }

        let mut header = &*prompt;
        if format.can_reason() {
            let unclosed = skip_back(header, &format.close);
            let opened = skip_back(unclosed.unwrap_or(header), &format.open);
            header = opened.unwrap_or(header);
        }
        let ending = plain.as_deref().and_then(|turn| after(turn, TEXT));
        let mut turns = Self {
            probe,
            header: header.into(),
            ending: ending.map(|ending| through_eos(ending).into()),
            format,
        };
        if let Some(answer) = plain
            .as_deref()
            .and_then(|turn| before(turns.body(turn), TEXT))
        {
            turns.add_answer(answer, &prompt);
        }
        turns.format = turns.format.complete(source);
        turns
    }

    fn add_answer(&mut self, answer: &str, prompt: &str) {
        // The template may write empty reasoning whose tags no other turn has shown.
        let mentioned = mentioned_tags(self.probe.template.source());
        let is_tagged =
            |(open, close): (String, String)| answer.contains(&open) || answer.contains(&close);
        if is_blank(answer) || !self.format.can_reason() && mentioned.is_some_and(is_tagged) {
            return;
        }
        self.format.answer = before_text(answer.trim_start_matches('\n'));
        self.add_closers();
        // Where reasoning is a message of its own, its end is how every message ends.
        if self.format.can_reason() && prompt.trim_end().ends_with(&self.format.close) {
            let unclosed = skip_back(prompt, &self.format.close).unwrap_or_default();
            if skip_back(unclosed, &self.format.open).is_none() {
                add(&mut self.format.pause, self.format.close.clone());
            }
        }
    }

    /// Adds the tags that close an answer before its turn ends.
    pub(super) fn add_closers(&mut self) {
        let ending = self.ending.as_deref().unwrap_or_default();
        for closer in prefixes_between_tags(ending).into_iter().take(2) {
            add(&mut self.format.pause, closer.trim().into());
        }
    }

    /// The turn for `message`, from where the model begins to write, without empty reasoning.
    pub(super) fn render(&self, message: Value) -> Option<String> {
        let turn = self.probe.after_question(&[message], false)?;
        Some(self.body(&turn).into())
    }

    fn body<'t>(&self, turn: &'t str) -> &'t str {
        let common = common_prefix(turn, &self.header).len();
        let mut body = &turn[common..];
        // The prompt may have further instructions before the header, which a whole turn lacks.
        let last = lexemes(self.header[common..].trim_end()).pop();
        if let Some(rest) = last
            .filter(|last| is_tag(last))
            .and_then(|last| after(body, last))
            && [TEXT, NAMES[0]].iter().any(|probe| rest.contains(probe))
        {
            body = rest;
        }
        for tag in [&self.format.open, &self.format.close] {
            body = skip(body, tag).unwrap_or(body);
        }
        body
    }

    /// Splits what follows the last call's arguments into the call's own markers and the turn's
    /// end.
    pub(super) fn split_ending<'t>(&mut self, tail: &'t str) -> (&'t str, &'t str) {
        let tail = through_eos(tail);
        let ending = self.ending.as_deref().unwrap_or_default();
        let mut shared = common_suffix(tail, ending).len();
        if shared == 0 && !is_blank(ending) {
            // A turn with calls has an end token of its own.
            let last = lexemes(tail).pop().filter(|last| is_tag(last));
            shared = last.map_or(0, str::len);
        } else if has_tag(&ending[..ending.len() - shared]) {
            self.add_closers();
        }
        tail.split_at(tail.len() - shared)
    }
}

fn through_eos(text: &str) -> &str {
    text[..text.find(EOS).map_or(text.len(), |at| at + EOS.len())].trim_end()
}

/// What a template renders after the user's text.
struct Samples<'a> {
    probe: &'a Probe<'a>,
    prompt: &'a str,
    /// A turn with only text.
    plain: Option<&'a str>,
    /// Turns with reasoning, if it is shown in them.
    with_text: Option<&'a str>,
    with_call: Option<&'a str>,
}

impl Samples<'_> {
    fn tags(&self) -> Option<(String, String)> {
        let close = self.close().filter(|close| !is_blank(close))?;
        let lead = before(self.with_text.or(self.with_call)?, REASONING)?;
        let header = common_prefix(lead, self.prompt);
        let rests = [lead, self.prompt].map(|text| &text[header.len()..]);
        // A prompt may close the reasoning at once, unless one of its own variables is set.
        let open = rests
            .into_iter()
            .find(|rest| !is_blank(rest) && rest.trim() != close.trim());
        let open = open.or_else(|| self.open_within(header, close))?;
        Some((open.into(), close.into()))
    }

    /// What follows reasoning, whether an answer or a call comes next.
    fn close(&self) -> Option<&str> {
        let to_call = self
            .with_call
            .and_then(|turn| between(turn, REASONING, NAMES[0]));
        let Some(to_text) = self
            .with_text
            .and_then(|turn| between(turn, REASONING, TEXT))
        else {
            return lexemes(to_call?.trim())
                .into_iter()
                .next()
                .filter(|first| is_tag(first));
        };
        let to_answer = self.plain.and_then(|turn| before(turn, TEXT));
        let answer = to_answer.map(|lead| &lead[common_prefix(lead, self.prompt).len()..]);
        let unanswered = answer.filter(|answer| !is_blank(answer));
        let unanswered = unanswered.and_then(|answer| skip_back(to_text, answer));
        let shared = to_call.map(|to_call| common_prefix(to_text, to_call));
        let found = unanswered
            .into_iter()
            .chain(shared)
            .find(|close| has_tag(close));
        Some(found.unwrap_or(to_text))
    }

    /// Finds the opening tag at the end of `header`, for a prompt that always opens the reasoning.
    fn open_within<'h>(&self, header: &'h str, close: &str) -> Option<&'h str> {
        let header = header.trim_end();
        let last = lexemes(header).pop().filter(|last| is_tag(last));
        if last.is_some_and(|last| last == close.trim().replacen('/', "", 1)) {
            return last;
        }
        let unreasoned = self.probe.without_thinking();
        let earlier = [say("assistant", TEXT), say("user", "Why?")];
        let others = [
            self.plain.map(Into::into),
            unreasoned.after_question(&[], true),
            self.probe.after_question(&earlier, true),
        ];
        let rests = others.into_iter().flatten();
        let rests = rests.map(|other| &header[common_prefix(header, &other).len()..]);
        let shortest = rests
            .filter(|rest| !is_blank(rest))
            .min_by_key(|rest| rest.len());
        shortest.or(last)
    }

    /// The tags of a template that renders no reasoning, but opens it in the prompt or cuts it out
    /// of earlier turns.
    fn opened_tags(&self) -> Option<(String, String)> {
        let source = self.probe.template.source();
        let header = self
            .plain
            .map_or("", |turn| common_prefix(self.prompt, turn));
        let opened = self
            .plain
            .and(lexemes(self.prompt[header.len()..].trim()).pop());
        let pair = opened.filter(|open| is_tag(open)).and_then(|open| {
            let close = format!("{}/{}", &open[..1], &open[1..]);
            source.contains(&close).then(|| (open.into(), close))
        });
        pair.or_else(|| mentioned_tags(source))
    }
}

/// The first pair of tags in a template's source that is named after thinking.
fn mentioned_tags(source: &str) -> Option<(String, String)> {
    let is_about_thinking = |tag: &&str| {
        let name = tag.trim_matches(['<', '>', '[', ']', '/']).to_lowercase();
        let mut words = name.split(':');
        words.any(|word| ["think", "thinking", "thought", "reasoning"].contains(&word))
    };
    let tags = lexemes(source).into_iter().filter(|lexeme| is_tag(lexeme));
    let tags = Vec::from_iter(tags.filter(is_about_thinking));
    // A closing tag shows that the tags come in pairs.
    let close = tags.iter().find(|tag| tag[1..].starts_with('/'));
    let tag = close.or(tags
        .iter()
        .find(|tag| **tag == crate::chat::formats::THINK.0))?;
    let (bracket, name) = (&tag[..1], tag[1..].trim_start_matches('/'));
    Some((format!("{bracket}{name}"), format!("{bracket}/{name}")))
}
