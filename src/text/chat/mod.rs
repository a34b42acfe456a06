//! Turns a conversation into what its next reply needs: a prompt, a grammar and a parser.

mod argument_grammar;
mod arguments;
mod caps;
mod choice;
mod content;
mod derive;
mod draft;
mod element_grammar;
mod elements;
mod event;
mod families;
mod formats;
mod history;
mod inline_media;
mod lark;
mod media;
mod mends;
mod message;
mod named;
mod parser;
mod pattern;
mod probe;
mod prompt;
mod python_grammar;
mod python_literal;
mod reply;
mod reply_grammar;
#[cfg(any(fuzzing, test, feature = "fixtures"))]
pub mod samples;
mod schema_variants;
mod syntax;
#[cfg(test)]
mod tests;
mod turns;
mod verbatim;
mod windows;
mod writer;

use std::collections::HashSet;
use std::sync::Arc;

use kiln_base::{Error, Result, quoted};
use serde_json::json;

use super::grammar::schema::UnlistedKeys;
use super::grammar::schema::warn_once;
use super::media::{MediaLayouts, TextOnly};
use super::template::{ControlEscaper, GoTemplate, Template, unescape};
use super::{Grammar, Tokenizer};
use caps::TemplateCaps;
use formats::THINK;
use prompt::PromptRenderer;
use reply_grammar::ReplyGrammar;
use syntax::{Calls, ReplyStart, Syntax, is_in_name};

pub use choice::StoredTemplate;
pub use content::Content;
pub use event::Event;
pub use inline_media::{decode_media, is_media_field};
pub use message::{Attachment, Conversation, Ending, Message, Tool, ToolCall, ToolChoice};
pub use reply::Reply;

const MAX_TOOLS: usize = 1024;
const MAX_NAME_LEN: usize = 128;

pub struct ChatTemplate {
    template: Template,
    caps: TemplateCaps,
    /// The model's other template, for conversations with tools.
    for_tools: Option<Box<Result<ChatTemplate>>>,
    is_assumed: bool,
    /// Whether earlier answers lose the reasoning in their text before a Go template sees them.
    drops_old_reasoning: bool,
}

impl std::fmt::Debug for ChatTemplate {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.source().fmt(formatter)
    }
}

pub struct Prepared {
    pub tokens: Vec<u32>,
    /// The prompt as the template rendered it.
    pub text: String,
    pub grammar: Option<Grammar>,
    pub reply: Reply,
}

impl ChatTemplate {
    /// Compiles a Jinja template.
    pub fn new(source: &str) -> Result<Self> {
        Template::compile(source).map(Self::probed)
    }

    /// Compiles a Go template, as Ollama's models have.
    pub fn go(source: &str) -> Result<Self> {
        Ok(Self::probed(Template::Go(
            GoTemplate::compile(source)?.into(),
        )))
    }

    fn probed(template: Template) -> Self {
        Self {
            caps: TemplateCaps::probe(&template),
            template,
            for_tools: None,
            is_assumed: false,
            drops_old_reasoning: false,
        }
    }

    /// The Jinja source of the built-in template that llama.cpp knows by this name.
    pub fn named(name: &str) -> Option<&'static str> {
        named::source(name)
    }

    /// The names of the built-in templates, in alphabetical order.
    pub fn names() -> impl Iterator<Item = &'static str> {
        named::names()
    }

    pub fn source(&self) -> &str {
        self.template.source()
    }

    pub fn can_reason(&self) -> bool {
        self.caps.turn.can_reason()
    }

    /// Whether the model has no template, and this one is its family's, although it seems to be a
    /// base model that was never trained to chat.
    pub fn is_assumed(&self) -> bool {
        self.is_assumed
    }

    /// Whether it is Ollama's template for a model that has no format, `{{ .Prompt }}`.
    pub fn is_passthrough(&self) -> bool {
        let source = self.template.as_go().map(GoTemplate::source);
        let action = source.and_then(|it| it.strip_prefix("{{")?.strip_suffix("}}"));
        action.is_some_and(|it| it.trim_matches([' ', '-']) == ".Prompt")
    }

    /// Whether [`Self::fill_in`] can be used.
    pub fn has_suffix(&self) -> bool {
        self.template
            .as_go()
            .is_some_and(|it| it.mentions("suffix"))
    }

    /// The prompt for the text between `prefix` and `suffix`.
    pub fn fill_in(&self, tokenizer: &Tokenizer, prefix: &str, suffix: &str) -> Result<Vec<u32>> {
        let escaper = ControlEscaper::strict(tokenizer);
        let variables = json!({"prompt": escaper.text(prefix), "suffix": escaper.text(suffix)});
        let text = self.template.render(&variables)?.text;
        let mut tokens = tokenizer.encode_pieces(unescape(tokenizer, &text))?;
        tokenizer.start_with_one_bos(&mut tokens);
        Ok(tokens)
    }

    /// Prepares the next reply to `chat`. Only the template can produce control tokens: their
    /// spellings in the conversation stay plain text.
    pub fn prepare(&self, tokenizer: &Arc<Tokenizer>, chat: &Conversation) -> Result<Prepared> {
        self.prepare_with(tokenizer, chat, &TextOnly)
    }

    /// The same for a model that may read pictures or sound.
    pub fn prepare_with(
        &self,
        tokenizer: &Arc<Tokenizer>,
        chat: &Conversation,
        layouts: &dyn MediaLayouts,
    ) -> Result<Prepared> {
        if let Some(template) = self
            .for_tools
            .as_deref()
            .filter(|_| !chat.offered().is_empty())
        {
            return template
                .as_ref()
                .map_err(Error::clone)?
                .prepare_with(tokenizer, chat, layouts);
        }
        let callable = callable(chat)?;
        // Some reasoning models have a template that does not mention reasoning, so the vocabulary
        // is checked for the tag.
        let has_tag = || {
            tokenizer
                .encode_fragment(THINK.1.as_bytes())
                .is_ok_and(|t| t.len() == 1)
        };
        let mut style = self.caps.turn.clone();
        if !style.can_reason() && has_tag() {
            style = style.with_tags(THINK);
        }
        let renderer = PromptRenderer::new(self, tokenizer, chat, &style, layouts)?;
        let prompt = renderer.prompt()?;

        let must_call = matches!(
            chat.tool_choice,
            ToolChoice::Required
                | ToolChoice::Named(_)
                | ToolChoice::Allowed { required: true, .. }
        );
        if prompt.opening == ReplyStart::Text && (must_call || chat.format.is_some()) {
            return Err(Error::Input(
                "an assistant's message cannot be continued under a format or a required tool; \
                 end with the user's message"
                    .into(),
            ));
        }
        let format = &self.caps.format;
        let mut calls = (!callable.is_empty()).then(|| Calls::new(format, &callable, tokenizer));
        let is_single = chat.parallel_tool_calls == Some(false)
            || matches!(chat.tool_choice, ToolChoice::Named(_));
        if let Some(calls) = calls.as_mut().filter(|_| is_single) {
            calls.is_single = true;
        }
        let syntax = Syntax::new(&style, calls, tokenizer);
        // A model means the keys of a call that it chose to make, in the notation that it learnt.
        // Otherwise a small one invents keys until its reply runs out.
        let keys = match self.caps.has_notation && !must_call {
            true => UnlistedKeys::Allowed,
            false => UnlistedKeys::IfMentioned,
        };
        let rules = ReplyGrammar {
            keys,
            syntax: &syntax,
            opening: prompt.opening,
            must_call,
            format: chat.format.as_ref(),
        };
        let grammar = rules.grammar(tokenizer)?;
        Ok(Prepared {
            tokens: prompt.tokens,
            text: prompt.text,
            grammar,
            reply: Reply::new(syntax, prompt.opening, chat.raw_reasoning, tokenizer),
        })
    }
}

/// Checks the tools, and returns those that the reply may call.
fn callable(chat: &Conversation) -> Result<Vec<&Tool>> {
    let fault = |problem: String| Err(Error::Input(problem));
    if chat.tools.len() > MAX_TOOLS {
        return fault(format!(
            "tools has {} entries; give at most {MAX_TOOLS}",
            chat.tools.len()
        ));
    }
    let mut names = HashSet::new();
    for tool in &chat.tools {
        let name = quoted(&tool.name);
        if !(1..=MAX_NAME_LEN).contains(&tool.name.len()) || !tool.name.chars().all(is_in_name) {
            return fault(format!(
                "tools has the name {name}; use up to {MAX_NAME_LEN} letters, digits and _-.:/"
            ));
        } else if !names.insert(&tool.name) {
            return fault(format!("tools has the name {name} twice; rename one"));
        } else if tool.parameters.as_ref().is_some_and(|it| !it.is_object()) {
            warn_once(&format!(
                "the schema of the tool {name} is not an object, so its arguments are free"
            ));
        }
    }
    let chosen = match &chat.tool_choice {
        ToolChoice::None => return Ok(Vec::new()),
        ToolChoice::Required if names.is_empty() => {
            return fault("tool_choice requires a call, and there are no tools; give some".into());
        }
        ToolChoice::Auto | ToolChoice::Required => return Ok(chat.tools.iter().collect()),
        ToolChoice::Allowed { names, required } if *required && names.is_empty() => {
            return fault("tool_choice requires a call, and allows no tool; list some".into());
        }
        ToolChoice::Allowed { names, .. } => &names[..],
        ToolChoice::Named(name) => std::slice::from_ref(name),
    };
    if let Some(name) = chosen.iter().find(|name| !names.contains(name)) {
        return fault(format!(
            "tool_choice names {}, which is not among the tools; name one that is",
            quoted(name)
        ));
    }
    let chosen: HashSet<_> = chosen.iter().collect();
    let tools = chat.tools.iter();
    Ok(tools.filter(|tool| chosen.contains(&tool.name)).collect())
}
