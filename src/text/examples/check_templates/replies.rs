//! Checks by round trip that Kiln reads what a template's model writes: a turn is rendered, and
//! then has to pass the grammar and come out of the parser as it went in.

use std::collections::BTreeSet;
use std::sync::Arc;

use kiln_text::fixtures::{parsed, with_added, with_control};
use kiln_text::sample::Grammars;
use kiln_text::samples::{calling, question};
use kiln_text::{ChatTemplate, Conversation, Ending, Message, Prepared, Tokenizer, ToolChoice};
use regex_automata::meta::Regex;
use serde_json::{Value, json};

use super::Result;

/// A template does not say which of its tokens end generation, so these are the usual ones.
const ENDS: &str = "<|im_end|> <|eot_id|> <|eom_id|> <|eot|> <|return|> <|call|> <|calls|> \
    <|END_OF_TURN_TOKEN|> <|ifm|im_end|> <|end_of_msg|> <end_of_sentence> [e~[ <SPECIAL_12> <sep> \
    <｜end▁of▁sentence｜> <end_of_turn> <turn|> <|tool_response> <|end_of_text|> <|role_end|> \
    </assistant> <｜hy_eos:opensource｜> <|content_model_end_sampling|> <|assistant_end|> \
    <|START_OF_TURN_TOKEN|> <|flush|> <seed:eos> \
    <|message_sep|>\n\nassistant";
/// These end a turn in some families, and only a part of one in others.
const LAST_ENDS: [&str; 2] = ["<|end|>", "<|message_sep|>"];
/// What a vocabulary is likely to have as control tokens.
const MARKERS: &str = concat!(
    r"<[|｜][^<> ]*>|<[^<> ]*\|>|\[/?[A-Z_]{4,}\]|\]<\]minimax\[>\[|｜DSML｜",
    r"|</?([a-z]+[:|])?(think|tool_calls?|arg_key|arg_value)(:[a-z]+)?>",
);

const REASONING: &str = "Is 1 < 2?";
const TEXT: &str = "Let me look.";

/// Returns a note on what the template has shown.
pub fn check(template: &ChatTemplate) -> Result<String> {
    let arguments = json!({
        "city": "Zürich 🦀, (a < b] {", "days": 3, "code": "007", "unit": "C", "live": true,
        "stops": [{"at": "a,b: }"}, {"at": "7"}],
    });
    let message = |text: &str, calls| {
        let mut message = calling(&arguments);
        message.content = text.into();
        message.tool_calls.truncate(calls);
        message
    };
    let mut messages = [
        message(TEXT, 0),
        message("", 1),
        message("", 2),
        message(TEXT, 1),
    ];
    let as_text = Model::new(template, with_added(&[]));
    // Reasoning with no marker before it cannot be told from an answer while it is streamed.
    let is_unmarked =
        as_text.write(&messages[0])?.starts_with(REASONING) && as_text.closing_tag("").is_empty();
    if is_unmarked {
        messages
            .iter_mut()
            .for_each(|message| message.reasoning_content = None);
    }
    let mut turns = Vec::new();
    for message in &messages {
        turns.push(as_text.write(message)?);
    }
    let (finder, all) = (Regex::new(MARKERS)?, turns.concat());
    let mut markers = BTreeSet::from_iter(finder.find_iter(&all).map(|found| &all[found.range()]));
    // Where a vocabulary has these, `<|end|>` does not end generation.
    markers.extend(["<|return|>", "<|call|>"]);
    let as_tokens = Model::new(template, with_control(&Vec::from_iter(markers)));

    let mut count = 0;
    for (model, vocabulary) in [(&as_text, "text"), (&as_tokens, "control tokens")] {
        for (message, turn) in messages.iter().zip(&turns) {
            let checked = model.check(message, turn);
            count += checked
                .map_err(|error| format!("with markers as {vocabulary}, {error}: {turn:?}"))?;
        }
        model
            .check_enforced(&turns[1])
            .map_err(|error| format!("with markers as {vocabulary}, {error}"))?;
        if let Some(turn) = model.left_open(&turns[1]) {
            let checked = model.check(&messages[1], &turn);
            count += checked.map_err(|error| format!("in open reasoning, {error}: {turn:?}"))?;
        }
    }
    let off = as_text.prepare(|chat| chat.arguments["enable_thinking"] = false.into())?;
    if off.reply.is_reasoning() {
        return Err("reasoning is open when it is turned off".into());
    }
    if !turns[1].contains("Zürich") && !turns[1].contains(r"Z\u00fcrich") {
        return Err(format!("no call is rendered: {:?}", turns[1]).into());
    }
    let notation = if turns[1].contains("{\"tool_call\":") {
        "generic"
    } else {
        "own"
    };
    let reasoning = match (is_unmarked, all.contains(REASONING)) {
        (true, _) => "unmarked",
        (_, true) => "with",
        _ => "without",
    };
    Ok(format!(
        "{count} round trips, {notation} notation, {reasoning} reasoning"
    ))
}

struct Model<'a> {
    template: &'a ChatTemplate,
    tokenizer: Arc<Tokenizer>,
    grammars: Grammars,
}

impl<'a> Model<'a> {
    fn new(template: &'a ChatTemplate, tokenizer: Tokenizer) -> Self {
        let tokenizer = Arc::new(tokenizer);
        let grammars = Grammars::new(tokenizer.clone());
        Self {
            template,
            tokenizer,
            grammars,
        }
    }

    fn prepare(&self, change: impl FnOnce(&mut Conversation)) -> Result<Prepared> {
        let mut chat = question();
        chat.messages[0].content = "Rain or shine".into();
        chat.arguments.insert("enable_thinking".into(), true.into());
        chat.arguments
            .insert("reasoning_effort".into(), "high".into());
        change(&mut chat);
        Ok(self.template.prepare(&self.tokenizer, &chat)?)
    }

    /// What the model would have written for `message`.
    fn write(&self, message: &Message) -> Result<String> {
        let prompt = self.prepare(|_| ())?;
        let whole = self.prepare(|chat| {
            chat.messages.push(message.clone());
            chat.ending = Ending::Closed;
        })?;
        let [header, turn] =
            [&prompt.text, &whole.text].map(|it| it.rsplit("Rain or shine").next().unwrap_or(it));
        let mut turn = without_header(turn, header);
        for end in ENDS.split(' ') {
            turn = turn.split(end).next().unwrap_or(turn);
        }
        for end in LAST_ENDS {
            turn = turn.trim_end().strip_suffix(end).unwrap_or(turn);
        }
        // The prompt may open reasoning that the template leaves out of a finished turn.
        let close = self.closing_tag("");
        Ok(match turn.contains(&close) {
            true => turn.trim_end().into(),
            false => format!("{REASONING}{close}{}", turn.trim_end()),
        })
    }

    /// Returns the number of round trips that `turn` has passed.
    fn check(&self, message: &Message, turn: &str) -> Result<usize> {
        let (text, call) = (turn.find(TEXT), turn.find("get_weather"));
        // Some templates put the text after the calls, or into a turn or the reasoning of its own.
        if !message.tool_calls.is_empty() && !message.content.is_empty() {
            let is_reasoning = text.is_some_and(|at| !self.closing_tag(&turn[..at]).is_empty());
            if is_reasoning || text.zip(call).is_none_or(|(text, call)| text > call) {
                return Ok(0);
            }
        }
        let choices = [ToolChoice::Auto, ToolChoice::Required];
        let choices = &choices[..1 + usize::from(message.content.is_empty())];
        for choice in choices {
            let Prepared {
                grammar, mut reply, ..
            } = self.prepare(|chat| chat.tool_choice = choice.clone())?;
            let (tokens, mut read) = (parsed(&self.tokenizer, turn), Message::default());
            let events = Vec::from_iter(tokens.iter().flat_map(|&token| reply.push(token)));
            events
                .iter()
                .chain(&reply.finish())
                .for_each(|event| read.absorb(event));

            let mut expected = message.clone();
            expected
                .reasoning_content
                .take_if(|_| !turn.contains(REASONING));
            // Some formats have one call in a turn.
            expected
                .tool_calls
                .truncate(1 + usize::from(turn.replace("get_weather", "").contains("get")));
            if summary(&read) != summary(&expected) {
                return Err(format!("the parser reads {}", summary(&read)).into());
            }
            let constraint = self
                .grammars
                .compile(&grammar.ok_or("there is no grammar")?)?;
            if !constraint.spells(&tokens, &self.tokenizer) {
                return Err(format!("the grammar for {choice:?} refuses").into());
            }
        }
        Ok(choices.len())
    }

    /// Checks that the grammar holds the call in `turn` to its schema. It would not if it took the
    /// call's markers for a mention.
    fn check_enforced(&self, turn: &str) -> Result<()> {
        let wrong = turn.replace("007", "x07");
        let grammar = self.prepare(|_| ())?.grammar.ok_or("there is no grammar")?;
        let tokens = parsed(&self.tokenizer, &wrong);
        match self
            .grammars
            .compile(&grammar)?
            .spells(&tokens, &self.tokenizer)
        {
            true => Err(format!("the grammar accepts wrong arguments: {wrong:?}").into()),
            false => Ok(()),
        }
    }

    /// The tag that would close the reasoning after `text`, which is empty outside reasoning.
    fn closing_tag(&self, text: &str) -> String {
        let Ok(Prepared { mut reply, .. }) = self.prepare(|_| ()) else {
            return String::new();
        };
        for token in parsed(&self.tokenizer, text) {
            reply.push(token);
        }
        let tokens = reply.reasoning_end().into_iter();
        let bytes = Vec::from_iter(tokens.flat_map(|token| self.tokenizer.token_bytes(token)));
        String::from_utf8_lossy(&bytes).into()
    }

    /// `turn` without the tag that closes its reasoning. Where reasoning is a message of its own,
    /// its end also begins the next one, and cannot be left out.
    fn left_open(&self, turn: &str) -> Option<String> {
        let close = self.closing_tag(&turn[..turn.find(REASONING)? + REASONING.len()]);
        let is_one_tag = close.matches('<').count() <= 1 && !close.contains("end_message");
        (is_one_tag && !close.is_empty()).then(|| turn.replacen(&close, "", 1))
    }
}

/// Drops what a turn has in common with the generation prompt, but no part of a tag.
fn without_header<'a>(turn: &'a str, header: &str) -> &'a str {
    let pairs = turn.chars().zip(header.chars()).take_while(|(a, b)| a == b);
    let common = &turn[..pairs.map(|(letter, _)| letter.len_utf8()).sum()];
    let open_tag = common
        .rfind('<')
        .filter(|&at| common != header && !common[at..].contains('>'));
    let rest = &turn[open_tag.unwrap_or(common.len())..];
    // The prompt may have further instructions before its last tag.
    let last_tag = header.rfind('<').filter(|_| common != header);
    (last_tag.and_then(|at| rest.strip_prefix(&header[at..]))).unwrap_or(rest)
}

fn summary(message: &Message) -> Value {
    let calls = message.tool_calls.iter();
    let calls = calls.map(|call| json!([call.name, call.arguments.parse::<Value>().ok()]));
    let reasoning = message.reasoning_content.as_deref().unwrap_or_default();
    json!([
        reasoning.trim(),
        message.content.trim(),
        Vec::from_iter(calls)
    ])
}
