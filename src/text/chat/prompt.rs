//! Renders a conversation, and says where the reply will begin.

use std::borrow::Cow;
use std::cell::Cell;

use kiln_base::{Cause, Error, Result, quoted};
use serde_json::{Value, json};

use super::formats::TurnFormat;
use super::history::{Adapted, MessageAdapter, with_known_roles};
use super::media::MediaMarks;
use super::mends::{self, Attempt, Mend, Mends, Traced};
use super::syntax::ReplyStart;
use super::windows::{self, WINDOW};
use super::{ChatTemplate, Conversation, Ending, Message, verbatim};
use crate::Tokenizer;
use crate::grammar::schema::warn_once;
use crate::media::MediaLayouts;
use crate::template::{
    ControlEscaper, MAX_OUTPUT_BYTES, MAX_STEPS, control_tokens, is_too_costly, too_many_steps,
    unescape,
};
use crate::tokenizer::TextOrToken;

/// Marks the end of a message that is to be continued. It is a Unicode noncharacter.
const CONTINUE_MARK: &str = "\u{FDD1}";

/// No context holds more messages, and each is copied a few times on its way to the template.
const MAX_MESSAGES: usize = 1 << 17;
/// The budget for all the renderings of one prompt, with their windows and mends.
const MAX_TOTAL_STEPS: u64 = 64 * MAX_STEPS;
/// The usual length of a token, for a prompt that was never tokenized.
const BYTES_PER_TOKEN: usize = 4;

pub struct PromptRenderer<'a> {
    owner: &'a ChatTemplate,
    tokenizer: &'a Tokenizer,
    chat: &'a Conversation,
    /// Those of `chat`, with the usual names of their roles, and with marks for their media.
    messages: Cow<'a, [Message]>,
    marks: MediaMarks<'a>,
    style: &'a TurnFormat,
    steps: Cell<u64>,
    /// Whether the whole conversation has proved too much for one rendering.
    needs_windows: Cell<bool>,
}

pub struct RenderedPrompt {
    pub tokens: Vec<u32>,
    pub text: String,
    pub opening: ReplyStart,
}

impl<'r> PromptRenderer<'r> {
    pub fn new(
        owner: &'r ChatTemplate,
        tokenizer: &'r Tokenizer,
        chat: &'r Conversation,
        style: &'r TurnFormat,
        layouts: &'r dyn MediaLayouts,
    ) -> Result<Self> {
        let (bytes, parts) = size(chat);
        if parts > MAX_MESSAGES || bytes > 4 * MAX_OUTPUT_BYTES {
            return Err(too_long(chat));
        }
        let mut messages = with_known_roles(&chat.messages)?;
        Ok(Self {
            owner,
            tokenizer,
            chat,
            marks: MediaMarks::new(&mut messages, layouts)?,
            messages,
            style,
            steps: Cell::new(0),
            needs_windows: Cell::new(false),
        })
    }

    pub fn prompt(mut self) -> Result<RenderedPrompt> {
        let (tokenizer, messages) = (self.tokenizer, std::mem::take(&mut self.messages));
        let (text, opening) = self.render(messages).map_err(|error| self.blame(error))?;
        let pieces = unescape(tokenizer, &text);
        let mut shown = Vec::new();
        for piece in &pieces {
            match piece {
                TextOrToken::Token(id) => shown.extend(tokenizer.token_bytes(*id)),
                TextOrToken::Text(text) => shown.extend(text),
            }
        }
        let mut text = self.marks.shown(String::from_utf8_lossy(&shown).into());
        if let Some(excess) = (self.chat.token_limit).and_then(|most| tokenizer.excess(&text, most))
        {
            return Err(overflow(excess.tokens));
        }
        let mut tokens = self.marks.encode(tokenizer, pieces)?;
        if !self.chat.earlier_tokens.is_empty() {
            let earlier = &self.chat.earlier_tokens;
            let repeated =
                usize::from(tokens.first().copied() == tokenizer.bos() && !tokens.is_empty());
            tokens.splice(..repeated, earlier.iter().copied());
            text.insert_str(0, &tokenizer.decode(earlier)?);
        }
        tokenizer.start_with_one_bos(&mut tokens);
        Ok(RenderedPrompt {
            tokens,
            text,
            opening,
        })
    }

    /// A limit that a long conversation runs into is the conversation's fault, and not the
    /// template's.
    fn blame(&self, error: Error) -> Error {
        let (bytes, parts) = size(self.chat);
        match is_too_costly(&error) && (parts > WINDOW || bytes > MAX_OUTPUT_BYTES / 16) {
            true => too_long(self.chat),
            false => error,
        }
    }

    fn render(&self, mut messages: Cow<[Message]>) -> Result<(String, ReplyStart)> {
        let add_generation_prompt = self.chat.ending == Ending::Reply;
        let is_begun = |last: &Message| {
            add_generation_prompt && last.role == "assistant" && last.tool_calls.is_empty()
        };
        let Some((last, earlier)) = messages.split_last().filter(|(last, _)| is_begun(last)) else {
            let text = self.render_messages(&messages, add_generation_prompt)?;
            return Ok(self.closed_if_off(text));
        };

        if self.is_verbatim() {
            return self.render_as_begun(&messages, last);
        }
        let escaper = ControlEscaper::strict(self.tokenizer);
        let mut text = self.render_messages(earlier, true)?;
        let opening = self.opening(&text);
        if let Some(reasoning) = self.unfinished_reasoning(last) {
            if opening != ReplyStart::Reasoning {
                text += &self.style.open;
            }
            return Ok((text + &escaper.text(reasoning), ReplyStart::Reasoning));
        } else if last.content.is_empty() {
            return Ok(self.closed_if_off(text));
        }
        // As in transformers, the message is rendered like any other, and cut where its text ends.
        let (begun, index) = (escaper.text(&last.content), earlier.len());
        messages.to_mut()[index].content += CONTINUE_MARK;
        let whole = self.render_messages(&messages, false)?;
        Ok(match whole.rsplit_once(CONTINUE_MARK) {
            Some((kept, _)) => (kept.into(), ReplyStart::Text),
            None => (text + &begun, ReplyStart::Text),
        })
    }

    /// A Go template decides for itself whether the assistant's last message is continued.
    fn render_as_begun(
        &self,
        messages: &[Message],
        last: &Message,
    ) -> Result<(String, ReplyStart)> {
        let text = self.render_messages(messages, true)?;
        let escapers = [ControlEscaper::usual, ControlEscaper::strict];
        let mut spellings = escapers
            .iter()
            .map(|it| it(self.tokenizer).text(&last.content));
        if last.content.is_empty() || !spellings.any(|begun| text.ends_with(&begun)) {
            return Ok(self.closed_if_off(text));
        }
        Ok(match self.unfinished_reasoning(last) {
            Some(_) => (text, ReplyStart::Reasoning),
            None => (text, ReplyStart::Text),
        })
    }

    /// Some templates open the reasoning in every prompt. If it is turned off, it is closed at
    /// once, as the templates with a switch do it.
    fn closed_if_off(&self, mut prompt: String) -> (String, ReplyStart) {
        let mut switches = ["enable_thinking", "thinking"].into_iter();
        let switch = switches.find_map(|name| self.chat.arguments.get(name));
        if self.opening(&prompt) == ReplyStart::Reasoning && switch.is_some_and(|it| *it == false) {
            let close = &self.style.close;
            prompt += &match prompt.ends_with('\n') {
                true => format!("\n{close}\n\n"),
                false => close.clone(),
            };
        }
        let opening = self.opening(&prompt);
        (prompt, opening)
    }

    /// The text of the reasoning, if the message ends within it.
    fn unfinished_reasoning<'a>(&self, message: &'a Message) -> Option<&'a str> {
        let style = Some(self.style).filter(|style| style.can_reason())?;
        match message.content.strip_prefix(&style.open) {
            Some(rest) => (!rest.contains(&style.close)).then_some(rest),
            None if message.content.is_empty() => message.reasoning_content.as_deref(),
            None => None,
        }
    }

    fn opening(&self, prompt: &str) -> ReplyStart {
        let style = self.style;
        let ends_with = |tag| style.can_reason() && prompt.trim_end().ends_with(tag);
        if ends_with(&style.open) {
            ReplyStart::Reasoning
        } else if ends_with(&style.close) && !style.pause.contains(&style.close) {
            // If the closing tag is also a pause, it ends every turn, and so does not show that
            // reasoning is over.
            ReplyStart::Answer
        } else {
            ReplyStart::Any
        }
    }

    fn render_messages(&self, messages: &[Message], add_generation_prompt: bool) -> Result<String> {
        let render = |mends: &Mends| self.render_mended(messages, mends, add_generation_prompt);
        // If every form is refused, the template gives its reason for the conversation as it came.
        let Some(mends) = self.settle(messages, add_generation_prompt)? else {
            return render(&Mends::default());
        };
        // A template may take a question in tags for a tool's result, and then find no question.
        // Any other refusal of the messages' text stands.
        let is_in_tags = |message: &Message| {
            let text = message.content.trim();
            message.role == "user" && text.starts_with('<') && text.ends_with('>')
        };
        match render(&mends) {
            Err(error) if !is_too_costly(&error) && messages.iter().any(is_in_tags) => {
                render(&mends.with(Mend::MarkEnds))
            }
            result => result,
        }
    }

    fn render_mended(
        &self,
        messages: &[Message],
        mends: &Mends,
        add_generation_prompt: bool,
    ) -> Result<String> {
        let tokenizer = self.tokenizer;
        let [usual, strict] = [ControlEscaper::usual, ControlEscaper::strict]
            .map(|escaper| self.adapter(mends, escaper(tokenizer)));
        let adapted = self.adapt(&usual, messages, "");
        let text = self.render_adapted(&usual, &adapted, add_generation_prompt)?;
        // A template may cut a word out of a message, or set two side by side, and so spell a
        // control token that neither held. Strict escaping rules that out, but it also hides tags
        // that templates look for, so its text is taken only where the control tokens differ.
        let escaped = self.adapt(&strict, messages, "");
        if escaped == adapted
            && !self
                .chat
                .arguments
                .values()
                .any(|it| usual.escaper.json(it) != strict.escaper.json(it))
        {
            return Ok(text);
        }
        let safe = self.render_adapted(&strict, &escaped, add_generation_prompt)?;
        let is_same = control_tokens(tokenizer, &text) == control_tokens(tokenizer, &safe);
        Ok(if is_same { text } else { safe })
    }

    /// Finds the mends with which the template renders every message.
    fn settle(&self, messages: &[Message], add_generation_prompt: bool) -> Result<Option<Mends>> {
        let caps = &self.owner.caps;
        let (traced, mut previous) = (Traced::new(messages), None);
        let mut attempt = |mends: &Mends| {
            let adapter = self.adapter(mends, ControlEscaper::usual(self.tokenizer));
            let adapted = self.adapt(&adapter, &traced.messages, &traced.offer);
            if previous.as_ref() == Some(&adapted) {
                return Ok(Attempt::Unchanged);
            }
            let adapted = previous.insert(adapted);
            match self.render_adapted(&adapter, adapted, add_generation_prompt) {
                Ok(_) if !caps.messages => Ok(Attempt::Accepted),
                Ok(prompt) => Ok(Attempt::Rendered {
                    prompt,
                    has_offer: adapted.has_offer,
                }),
                Err(error) if is_too_costly(&error) => Err(error),
                Err(_) => Ok(Attempt::Refused),
            }
        };
        // The author of a Go template has decided what it shows, and the model was used that way.
        if self.is_verbatim() {
            if let Attempt::Rendered { prompt, .. } = attempt(&Mends::default())?
                && let Some(part) = traced.describe_loss(&prompt)
            {
                warn_once(&format!(
                    "the model's template leaves out {part}, as it does in Ollama"
                ));
            }
            return Ok(Some(Mends::default()));
        }
        match mends::settle(&traced, false, &mut attempt)? {
            // A template that walks schemas may fail on one that its author did not foresee.
            None if caps.tools && !self.chat.offered().is_empty() => {
                mends::settle(&traced, true, attempt)
            }
            mends => Ok(mends),
        }
    }

    /// Whether the template is one of Ollama's, and can have the conversation as Ollama gives it.
    /// Where Ollama would refuse tools, they are written into the text as for any other template.
    fn is_verbatim(&self) -> bool {
        let has_calls = |it: &Message| it.role == "tool" || !it.tool_calls.is_empty();
        let has_tools = !self.chat.offered().is_empty() || self.chat.messages.iter().any(has_calls);
        let template = self.owner.template.as_go();
        template.is_some_and(|it| !has_tools || it.mentions("tools") && it.mentions("messages"))
    }

    fn adapt(&self, adapter: &MessageAdapter, messages: &[Message], offer_end: &str) -> Adapted {
        let tools = self.chat.offered();
        match self.is_verbatim() {
            true => verbatim::adapt(
                messages,
                tools,
                self.owner.drops_old_reasoning,
                adapter.escaper,
            ),
            false => adapter.adapt(messages, tools, offer_end),
        }
    }

    fn adapter<'a>(&'a self, mends: &'a Mends, escaper: ControlEscaper<'a>) -> MessageAdapter<'a> {
        MessageAdapter {
            caps: &self.owner.caps,
            mends,
            source: self.owner.template.source(),
            escaper,
        }
    }

    fn render_adapted(
        &self,
        adapter: &MessageAdapter,
        adapted: &Adapted,
        add_generation_prompt: bool,
    ) -> Result<String> {
        let variables = self.variables(adapted, add_generation_prompt, adapter.escaper)?;
        let render = |turns: Vec<Value>| {
            let mut variables = variables.clone();
            variables["messages"] = turns.into();
            if self.steps.get() > MAX_TOTAL_STEPS {
                return Err(too_many_steps());
            }
            let rendered = self
                .owner
                .caps
                .needs
                .render(&self.owner.template, variables)?;
            self.steps.set(self.steps.get() + rendered.steps);
            Ok(rendered.text)
        };
        // A Go template takes only text, and Ollama puts a picture into that too.
        let render = |turns| match self.owner.template.as_go() {
            Some(_) => render(turns),
            None => self.marks.render(turns, render),
        };
        let prompt = match (!self.needs_windows.get()).then(|| render(adapted.turns.clone())) {
            Some(whole)
                if !whole.as_ref().is_err_and(is_too_costly) || adapted.turns.len() <= WINDOW =>
            {
                whole
            }
            _ => {
                self.needs_windows.set(true);
                windows::render(&adapted.turns, render)
            }
        };
        Ok(adapter.attach(prompt?, &adapted.detached))
    }

    /// The template's variables, with no messages yet.
    fn variables(
        &self,
        adapted: &Adapted,
        add_generation_prompt: bool,
        escaper: ControlEscaper,
    ) -> Result<Value> {
        let mut variables = json!({
            "messages": [], "tools": adapted.tools, "add_generation_prompt": add_generation_prompt,
        });
        for (name, token) in self.tokenizer.named_tokens() {
            // A missing token is empty rather than undefined, because templates concatenate these
            // without checking.
            let spelling = token.and_then(|token| self.tokenizer.spelling(token));
            variables[name] = String::from_utf8_lossy(spelling.unwrap_or_default()).into();
        }
        for (name, value) in &self.chat.arguments {
            if variables.get(name).is_some() {
                let name = quoted(name);
                return Err(Error::Input(format!(
                    "the template's variable {name} is set by Kiln; leave it out"
                )));
            }
            variables[name] = escaper.json(value);
        }
        // DeepSeek's templates call this variable `thinking`.
        if !self.owner.template.source().contains("enable_thinking")
            && variables.get("thinking").is_none()
            && let Some(thinks) = variables.get("enable_thinking").cloned()
        {
            variables["thinking"] = thinks;
        }
        Ok(variables)
    }
}

/// The bytes of a conversation's text, and the number of its messages, calls and media.
fn size(chat: &Conversation) -> (usize, usize) {
    let (mut bytes, mut parts) = (0, 0);
    for message in &chat.messages {
        let calls = message.tool_calls.iter();
        bytes += message.content.len() + calls.map(|it| it.arguments.len()).sum::<usize>();
        bytes += message.reasoning_content.as_ref().map_or(0, String::len);
        parts += 1 + message.tool_calls.len() + message.media.len();
    }
    (bytes, parts)
}

fn too_long(chat: &Conversation) -> Error {
    let (bytes, parts) = size(chat);
    overflow(bytes / BYTES_PER_TOKEN + parts * BYTES_PER_TOKEN)
}

/// The number of tokens is an estimate, and the size of the context is for the caller to add.
fn overflow(tokens: usize) -> Error {
    Error::from(Cause::PromptTooLong {
        tokens,
        pictures: 0,
        context: 0,
        input: None,
        can_grow: false,
    })
}
