//! Renders a conversation, and says where the reply will begin.

use kiln_base::{Error, Result, quoted};
use serde_json::{Value, json};

use super::caps::TemplateCaps;
use super::formats::ReasoningFormat;
use super::history::{MessageAdapter, fold_system, join_neighbours};
use super::syntax::ReplyStart;
use super::{ChatTemplate, Conversation, Ending, Message, ToolChoice};
use crate::Tokenizer;
use crate::template::{ControlEscaper, control_tokens, unescape};
use crate::tokenizer::TextOrToken;

/// Marks the end of a message that is to be continued. It is a Unicode noncharacter.
const CONTINUE_MARK: &str = "\u{FDD1}";

pub struct PromptRenderer<'a> {
    pub owner: &'a ChatTemplate,
    pub tokenizer: &'a Tokenizer,
    pub chat: &'a Conversation,
    pub style: Option<&'a ReasoningFormat>,
}

pub struct RenderedPrompt {
    pub tokens: Vec<u32>,
    pub text: String,
    pub opening: ReplyStart,
}

impl PromptRenderer<'_> {
    pub fn prompt(&self) -> Result<RenderedPrompt> {
        let tokenizer = self.tokenizer;
        // A template may cut a word out of a message, or set two side by side, and so spell a
        // control token that neither held. Strict escaping rules that out, but it also hides tags
        // that templates look for, so its text is taken only where the control tokens differ.
        let (usual, strict) = (
            ControlEscaper::usual(tokenizer),
            ControlEscaper::strict(tokenizer),
        );
        let (mut text, mut opening) = self.render(usual)?;
        let (safe, safe_opening) = self.render(strict)?;
        if control_tokens(tokenizer, &text) != control_tokens(tokenizer, &safe) {
            (text, opening) = (safe, safe_opening);
        }

        let pieces = unescape(tokenizer, &text);
        let mut shown = Vec::new();
        for piece in &pieces {
            match piece {
                TextOrToken::Token(id) => shown.extend(tokenizer.token_bytes(*id)),
                TextOrToken::Text(text) => shown.extend(text),
            }
        }
        let mut tokens = tokenizer.encode_pieces(pieces)?;
        tokenizer.start_with_one_bos(&mut tokens);
        Ok(RenderedPrompt {
            tokens,
            text: String::from_utf8_lossy(&shown).into(),
            opening,
        })
    }

    fn render(&self, escaper: ControlEscaper) -> Result<(String, ReplyStart)> {
        let (messages, add_generation_prompt) =
            (&self.chat.messages[..], self.chat.ending == Ending::Reply);
        let is_begun = |last: &Message| {
            add_generation_prompt && last.role == "assistant" && last.tool_calls.is_empty()
        };
        let Some((last, earlier)) = messages.split_last().filter(|(last, _)| is_begun(last)) else {
            let text = self.render_messages(messages, add_generation_prompt, escaper)?;
            let opening = self.opening(&text);
            return Ok((text, opening));
        };

        let mut text = self.render_messages(earlier, true, escaper)?;
        let opening = self.opening(&text);
        if let Some((open, reasoning)) = self.unfinished_reasoning(last) {
            if opening != ReplyStart::Reasoning {
                text += open;
            }
            return Ok((text + &escaper.text(reasoning), ReplyStart::Reasoning));
        } else if last.content.is_empty() {
            return Ok((text, opening));
        }
        // As in transformers, the message is rendered like any other, and cut where its text ends.
        let mut marked = messages.to_vec();
        marked[earlier.len()].content += CONTINUE_MARK;
        let whole = self.render_messages(&marked, false, escaper)?;
        Ok(match whole.rsplit_once(CONTINUE_MARK) {
            Some((kept, _)) => (kept.into(), ReplyStart::Text),
            None => (text + &escaper.text(&last.content), ReplyStart::Text),
        })
    }

    /// The opening tag and the text, if the message ends within its reasoning.
    fn unfinished_reasoning<'a>(&'a self, message: &'a Message) -> Option<(&'a str, &'a str)> {
        let style = self.style?;
        let reasoning = match message.content.strip_prefix(style.open) {
            Some(rest) => (!rest.contains(style.close)).then_some(rest),
            None if message.content.is_empty() => message.reasoning_content.as_deref(),
            None => None,
        };
        Some((style.open, reasoning?))
    }

    fn opening(&self, prompt: &str) -> ReplyStart {
        let ends_with = |tag| prompt.trim_end().ends_with(tag);
        match self.style {
            Some(style) if ends_with(style.open) => ReplyStart::Reasoning,
            // If the closing tag is also a pause, it ends every turn, and so does not show that
            // reasoning is over.
            Some(style) if ends_with(style.close) && !style.pause.contains(&style.close) => {
                ReplyStart::Answer
            }
            _ => ReplyStart::Any,
        }
    }

    fn render_messages(
        &self,
        messages: &[Message],
        add_generation_prompt: bool,
        escaper: ControlEscaper,
    ) -> Result<String> {
        let mut caps = self.owner.caps;
        let rendered = self.render_with(&caps, messages, add_generation_prompt, escaper);
        if rendered.is_ok() || !caps.tools || self.chat.tools.is_empty() {
            return rendered;
        }
        // A template that walks schemas may fail on one that its author did not foresee, so the
        // tools are then offered as plain text.
        caps.tools = false;
        self.render_with(&caps, messages, add_generation_prompt, escaper)
            .or(rendered)
    }

    fn render_with(
        &self,
        caps: &TemplateCaps,
        messages: &[Message],
        add_generation_prompt: bool,
        escaper: ControlEscaper,
    ) -> Result<String> {
        let (template, chat) = (&self.owner.template, self.chat);
        let history = MessageAdapter {
            caps,
            source: template.source(),
            escaper,
        };
        let tools = match chat.tool_choice {
            ToolChoice::None => &[][..],
            _ => &chat.tools,
        };
        let mut variables = json!({
            "messages": history.messages(messages, tools)?,
            "tools": history.tools(tools),
            "add_generation_prompt": add_generation_prompt,
        });
        for (name, token) in self.tokenizer.named_tokens() {
            // A missing token is empty rather than undefined, because templates concatenate these
            // without checking.
            let spelling = token.and_then(|token| self.tokenizer.spelling(token));
            variables[name] = String::from_utf8_lossy(spelling.unwrap_or_default()).into();
        }
        for (name, value) in &chat.arguments {
            if variables.get(name).is_some() {
                let name = quoted(name);
                return Err(Error::Input(format!(
                    "the template's variable {name} is set by Kiln; leave it out"
                )));
            }
            variables[name] = escaper.json(value);
        }
        // DeepSeek's templates call this variable `thinking`.
        if !template.source().contains("enable_thinking")
            && variables.get("thinking").is_none()
            && let Some(thinks) = variables.get("enable_thinking").cloned()
        {
            variables["thinking"] = thinks;
        }

        let mut rendered = template.render(&variables);
        // Firefunction's template fails without these two variables. They can be placeholders,
        // because its tools are already in the system message.
        if rendered.is_err() && template.source().contains("functions") {
            let today = chrono::Local::now().format("%b %d %Y").to_string();
            for (name, value) in [("functions", ""), ("datetime", &today)] {
                if variables.get(name).is_none() {
                    variables[name] = value.into();
                }
            }
            rendered = template.render(&variables);
        }
        // A template may refuse two turns in a row of one role, or a system message in this
        // position.
        for mend in [join_neighbours, |turns| join_neighbours(fold_system(turns))] {
            if let (Err(_), Value::Array(turns)) = (&rendered, &mut variables["messages"]) {
                let mended = mend(turns.clone());
                if mended != std::mem::replace(turns, mended.clone()) {
                    rendered = template.render(&variables).or(rendered);
                }
            }
        }
        rendered
    }
}
