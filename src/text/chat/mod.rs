//! Turns a conversation into what its next reply needs: a prompt, a grammar and a parser.

mod argument_grammar;
mod arguments;
mod caps;
mod event;
mod formats;
mod history;
mod lark;
mod message;
mod parser;
mod pattern;
mod prompt;
mod reply;
mod reply_grammar;
#[cfg(any(fuzzing, test, feature = "fixtures"))]
pub mod samples;
mod schema_variants;
mod syntax;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::sync::Arc;

use kiln_base::{Error, Result, quoted};
use kiln_formats::gguf::Metadata;

use super::grammar::schema;
use super::template::Template;
use super::{Grammar, Tokenizer};
use caps::TemplateCaps;
use formats::{ReasoningFormat, THINK};
use parser::ReplyParser;
use prompt::PromptRenderer;
use reply_grammar::ReplyGrammar;
use syntax::{Calls, ReplyStart, Syntax, is_in_name};

pub use event::Event;
pub use message::{Conversation, Ending, Message, Tool, ToolCall, ToolChoice};
pub use reply::Reply;

const MAX_TOOLS: usize = 1024;
const MAX_NAME_LEN: usize = 128;

pub struct ChatTemplate {
    template: Template,
    caps: TemplateCaps,
    style: Option<&'static ReasoningFormat>,
}

pub struct Prepared {
    pub tokens: Vec<u32>,
    /// The prompt as the template rendered it.
    pub text: String,
    pub grammar: Option<Grammar>,
    pub reply: Reply,
}

impl ChatTemplate {
    /// Returns `None` for a model without a template.
    pub fn from_metadata(metadata: &Metadata) -> Result<Option<Self>> {
        let source = metadata.get::<&str>("tokenizer.chat_template")?;
        let source = source.filter(|source| !source.trim().is_empty());
        source.map(Self::new).transpose()
    }

    pub fn new(source: &str) -> Result<Self> {
        let template = Template::compile(source)?;
        Ok(Self {
            caps: TemplateCaps::probe(&template),
            style: ReasoningFormat::of(source),
            template,
        })
    }

    pub fn source(&self) -> &str {
        self.template.source()
    }

    pub fn can_reason(&self) -> bool {
        self.style.is_some()
    }

    /// Prepares the next reply to `chat`. Only the template can produce control tokens: their
    /// spellings in the conversation stay plain text.
    pub fn prepare(&self, tokenizer: &Arc<Tokenizer>, chat: &Conversation) -> Result<Prepared> {
        let callable = callable(chat)?;
        // Some reasoning models have a template that does not mention reasoning, so the vocabulary
        // is checked for the tag.
        let has_tag = || {
            tokenizer
                .encode_fragment(THINK.close.as_bytes())
                .is_ok_and(|t| t.len() == 1)
        };
        let style = self.style.or_else(|| has_tag().then_some(&THINK));
        let renderer = PromptRenderer {
            owner: self,
            tokenizer,
            chat,
            style,
        };
        let prompt = renderer.prompt()?;

        let must_call = matches!(
            chat.tool_choice,
            ToolChoice::Required | ToolChoice::Named(_)
        );
        if prompt.opening == ReplyStart::Text && (must_call || chat.format.is_some()) {
            return Err(Error::Input(
                "an assistant's message cannot be continued under a format or a required tool; \
                 end with the user's message"
                    .into(),
            ));
        }
        let format = self.caps.format;
        let calls = (!callable.is_empty()).then(|| Calls::new(format, &callable, tokenizer));
        let syntax = Syntax::new(style, calls, tokenizer);
        let rules = ReplyGrammar {
            syntax: &syntax,
            opening: prompt.opening,
            must_call,
            may_call_several: chat.parallel_tool_calls != Some(false)
                && !matches!(chat.tool_choice, ToolChoice::Named(_)),
            format: chat.format.as_ref(),
        };
        let grammar = rules.grammar(tokenizer)?;
        let parser = ReplyParser::new(syntax, prompt.opening, chat.raw_reasoning, tokenizer);
        Ok(Prepared {
            tokens: prompt.tokens,
            text: prompt.text,
            grammar,
            reply: Reply::new(parser, tokenizer),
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
        } else if tool
            .parameters
            .as_ref()
            .is_some_and(|schema| !schema.is_object())
        {
            return fault(format!(
                "tools has no schema for the parameters of {name}; give an object"
            ));
        }
        tool.parameters.iter().try_for_each(schema::check)?;
    }
    let tools = chat.tools.iter();
    match &chat.tool_choice {
        ToolChoice::None => Ok(Vec::new()),
        ToolChoice::Required if names.is_empty() => {
            fault("tool_choice requires a call, and there are no tools; give some".into())
        }
        ToolChoice::Named(name) if !names.contains(name) => fault(format!(
            "tool_choice names {}, which is not among the tools; name one that is",
            quoted(name)
        )),
        ToolChoice::Named(name) => Ok(tools.filter(|tool| tool.name == *name).collect()),
        ToolChoice::Auto | ToolChoice::Required => Ok(tools.collect()),
    }
}
