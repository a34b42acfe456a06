//! Detects a chat template's capabilities, by rendering small conversations and inspecting the
//! result.

use std::cell::Cell;

use serde_json::{Value, json};

use super::derive::{self, Turns};
use super::formats::{ToolCallFormat, TurnFormat};
use super::probe::*;
use crate::template::{MAX_STEPS, Template};

/// Where templates look for a message's reasoning.
const REASONING_KEYS: [&str; 5] = [
    "reasoning_content",
    "thinking",
    "reasoning",
    "thought",
    "tool_plan",
];

/// What a template can render. Whatever it cannot, Kiln writes into the text of the messages.
#[derive(Clone)]
pub struct TemplateCaps {
    pub needs: Needs,
    /// Whether it renders a user's or a system message at all.
    pub messages: bool,
    pub system: bool,
    /// Whether it renders a system message that is not the first message.
    pub later_system: bool,
    pub tools: bool,
    pub calls: Option<CallEncoding>,
    pub parallel_calls: bool,
    pub text_beside_calls: bool,
    /// Whether it refuses a message with calls that has both text and reasoning.
    pub text_excludes_reasoning: bool,
    pub results: bool,
    pub reasoning_key: &'static str,
    /// Whether its generation prompt ends with the tag that opens the reasoning.
    pub opens_reasoning: bool,
    /// Whether `format` is the model's own, and not the generic one.
    pub has_notation: bool,
    pub format: ToolCallFormat,
    pub turn: TurnFormat,
}

impl TemplateCaps {
    pub fn probe(template: &Template) -> Self {
        let steps_left = Cell::new(MAX_STEPS);
        let bare = fitted_probe(template, &steps_left);
        let (user, system) = (say("user", QUESTION), say("system", TEXT));
        let plain = say("assistant", "Yes");
        let mut probe = bare.clone();
        probe.has_tools = true;
        probe.has_tools = probe.shows(std::slice::from_ref(&user), PURPOSE);
        let result = json!({
            "role": "tool", "content": "proberesult", "name": NAMES[0], "tool_call_id": IDS[0],
        });
        let replay = |message: Value| probe.render(&[user.clone(), message, result.clone()], true);
        let replays = |message: Value, word| replay(message).is_some_and(|it| it.contains(word));

        let shown = CallEncoding::all().into_iter();
        let shown = Vec::from_iter(shown.filter(|it| replays(it.message(1), VALUES[0])));
        let reasoning_key = reasoning_key(&probe, shown.first().copied());
        let derived = shown.iter().find_map(|&encoding| {
            let mut turns = Turns::derive(&probe, reasoning_key, Some(encoding));
            let format = derive::calls(&mut turns, encoding)?;
            Some((Some(encoding), Some(format), turns.format))
        });
        let (calls, native, turn) = derived.unwrap_or_else(|| {
            // The arguments must come out as JSON, and neither as a Python dictionary nor as JSON
            // escaped within a string.
            let is_garbled = |encoding: &CallEncoding| {
                let text = replay(encoding.message(1)).unwrap_or_default();
                ['\'', '\\']
                    .iter()
                    .any(|end| text.contains(&format!("{}{end}", VALUES[0])))
            };
            let has_go_tools = template.as_go().is_some_and(|it| it.mentions("tools"));
            let native = ToolCallFormat::mentioned_in(template.source())
                .or_else(|| has_go_tools.then(ToolCallFormat::bare_json));
            let calls = shown
                .iter()
                .copied()
                .find(|it| native.is_some() && !is_garbled(it));
            (
                calls,
                native,
                Turns::derive(&probe, reasoning_key, calls).format,
            )
        });

        let with_text = calls.map(|encoding| {
            let mut message = encoding.message(1);
            message["content"] = TEXT.into();
            message
        });
        let text_beside_calls = with_text.clone().is_none_or(|message| {
            replay(message).is_some_and(|it| it.contains(TEXT) && it.contains(VALUES[0]))
        });
        let with_both = with_text.map(|mut message| {
            message[reasoning_key] = REASONING.into();
            message
        });
        let two_calls =
            |encoding: CallEncoding| encoding.calling(&VALUES.map(|it| json!({KEYS[0]: it})));
        let before_result = calls.map_or_else(|| plain.clone(), |encoding| encoding.message(1));
        let question = bare.render(std::slice::from_ref(&user), true);
        let shows_system = bare.shows(&[system.clone(), user.clone()], TEXT);
        let opens_reasoning = !turn.open.is_empty()
            && (question.as_ref()).is_some_and(|it| it.trim_end().ends_with(&turn.open));
        Self {
            messages: shows_system || question.as_ref().is_some_and(|it| it.contains(QUESTION)),
            system: shows_system || question.is_none_or(|it| it.is_empty()),
            later_system: bare.shows(&[user.clone(), plain, system, user.clone()], TEXT),
            tools: probe.has_tools && native.is_some(),
            calls,
            parallel_calls: calls.is_none_or(|it| replays(two_calls(it), VALUES[1])),
            text_beside_calls,
            text_excludes_reasoning: text_beside_calls
                && with_both.is_some_and(|it| replay(it).is_none()),
            results: native.is_some() && replays(before_result, "proberesult"),
            reasoning_key,
            opens_reasoning,
            has_notation: native.is_some(),
            format: native.unwrap_or_else(ToolCallFormat::generic),
            turn,
            needs: bare.needs,
        }
    }
}

/// Returns a probe that gives the template what it needs to render a plain conversation.
fn fitted_probe<'a>(template: &'a Template, steps_left: &'a Cell<u64>) -> Probe<'a> {
    let mut probe = Probe {
        template,
        needs: Needs::default(),
        has_tools: false,
        thinks: true,
        steps_left,
    };
    let user = say("user", QUESTION);
    let fails = probe.render(std::slice::from_ref(&user), true).is_none();
    probe.needs.functions = fails && template.source().contains("functions");
    let answered = [user.clone(), say("assistant", TEXT), user.clone()];
    if !probe.shows(&answered, TEXT) {
        probe.needs.reasoning = true;
        probe.needs.reasoning = probe.shows(&answered, TEXT);
    }
    for (role, messages) in [
        ("user", vec![say("user", TEXT)]),
        ("system", vec![say("system", TEXT), user]),
        ("assistant", answered.into()),
    ] {
        if !probe.shows(&messages, TEXT) {
            probe.needs.parts.push(role);
            if !probe.shows(&messages, TEXT) {
                probe.needs.parts.pop();
            }
        }
    }
    probe
}

fn reasoning_key(probe: &Probe, encoding: Option<CallEncoding>) -> &'static str {
    let messages = [
        Some(say("assistant", TEXT)),
        encoding.map(|it| it.message(1)),
    ];
    let rendered = String::from_iter(messages.into_iter().flatten().filter_map(|mut message| {
        for key in REASONING_KEYS {
            message[key] = format!("{REASONING}{key}.").into();
        }
        probe.after_question(&[message], false)
    }));
    let is_shown = |key: &&str| rendered.contains(&format!("{REASONING}{key}."));
    // A template may show reasoning only when one of its own variables asks for that.
    let is_named = |key: &&str| {
        let uses = [
            format!("message.{key}"),
            format!("'{key}'"),
            format!("\"{key}\""),
        ];
        uses.iter()
            .any(|text| probe.template.source().contains(text))
    };
    let mut keys = REASONING_KEYS.into_iter();
    let key = keys.clone().find(is_shown).or_else(|| keys.find(is_named));
    key.unwrap_or(REASONING_KEYS[0])
}
