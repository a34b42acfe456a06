//! A model's Jinja chat template: from a conversation to the tokens of its prompt.

mod escape;
mod jinja;
mod json;
mod source;
#[cfg(test)]
mod tests;

use minijinja::{Value, context};

use super::Tokenizer;
use crate::error::{Error, Result, quoted};
use crate::gguf::Metadata;
use jinja::Jinja;

/// A closed set, because templates build control tokens out of a role's name.
const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// `system`, `developer`, `user`, `assistant` or `tool`.
    pub role: String,
    pub content: String,
}

impl Message {
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        let (role, content) = (role.into(), content.into());
        Self { role, content }
    }
}

pub struct ChatTemplate {
    jinja: Jinja,
    knows_developer: bool,
}

impl ChatTemplate {
    /// `None` for a model without a template.
    pub fn from_metadata(metadata: &Metadata) -> Result<Option<Self>> {
        let source = metadata.get::<&str>("tokenizer.chat_template")?;
        let source = source.filter(|source| !source.trim().is_empty());
        source.map(Self::new).transpose()
    }

    fn new(source: &str) -> Result<Self> {
        Ok(Self {
            jinja: Jinja::compile(source)?,
            knows_developer: source.contains("'developer'") || source.contains("\"developer\""),
        })
    }

    /// The prompt that asks for the assistant's next turn. Only the template makes control tokens:
    /// their text inside a message stays text.
    pub fn encode(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<u32>> {
        let prepare = |message: &Message| {
            let content = escape::hide_control_tokens(tokenizer, &message.content);
            Ok(Message::new(self.role_for(&message.role)?, content))
        };
        let messages = messages.iter().map(prepare).collect::<Result<Vec<_>>>()?;
        let prompt = self.render_keeping_system(tokenizer, &messages)?;
        let mut ids = tokenizer.encode_pieces(escape::split_and_restore(tokenizer, &prompt))?;
        tokenizer.start_with_one_bos(&mut ids);
        Ok(ids)
    }

    fn role_for<'a>(&self, role: &'a str) -> Result<&'a str> {
        match role {
            "developer" if !self.knows_developer => Ok("system"),
            _ if ROLES.contains(&role) => Ok(role),
            _ => Err(Error::Input(format!(
                "the role {} is not known; use one of: {}",
                quoted(role),
                ROLES.join(", ")
            ))),
        }
    }

    /// Some templates refuse a system message, and some drop it without a word.
    fn render_keeping_system(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<String> {
        let rendered = self.render(tokenizer, messages);
        let has_system = messages.iter().any(|message| message.role == "system");
        if has_system && (rendered.is_err() || self.drops_system(tokenizer)) {
            return self.render(tokenizer, &fold_system(messages));
        }
        rendered
    }

    fn drops_system(&self, tokenizer: &Tokenizer) -> bool {
        const PROBE: &str = "0451-7734";
        let messages = [Message::new("system", PROBE), Message::new("user", "Hi")];
        (self.render(tokenizer, &messages)).is_ok_and(|prompt| !prompt.contains(PROBE))
    }

    fn render(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<String> {
        let message = |Message { role, content }: &Message| {
            context! { role => role.as_str(), content => content.as_str() }
        };
        let mut variables = vec![
            ("messages", messages.iter().map(message).collect()),
            ("add_generation_prompt", Value::from(true)),
            // transformers defines these even when it has none.
            ("tools", Value::from(())),
            ("documents", Value::from(())),
        ];
        for (name, token) in tokenizer.named_tokens() {
            // Empty and not undefined, since templates concatenate these without asking.
            let spelling = token.and_then(|token| tokenizer.spelling(token));
            let spelling = String::from_utf8_lossy(spelling.unwrap_or_default());
            variables.push((name, Value::from(&*spelling)));
        }
        self.jinja.render(Value::from_pairs(variables))
    }
}

/// Moves the text of the system messages to the head of the first user turn.
fn fold_system(messages: &[Message]) -> Vec<Message> {
    let is_system = |message: &Message| message.role == "system";
    let (system, mut rest): (Vec<_>, Vec<_>) = messages.iter().cloned().partition(is_system);
    let mut texts: Vec<_> = system.into_iter().map(|message| message.content).collect();
    let first_user = rest.iter().position(|message| message.role == "user");
    texts.extend(first_user.map(|index| rest.remove(index).content));
    texts.retain(|text| !text.is_empty());
    let folded = Message::new("user", texts.join("\n\n"));
    rest.insert(first_user.unwrap_or(0), folded);
    rest
}
