//! What the engine is asked for, and why it may say no.

use crate::error::Error;
use crate::sample;
use crate::text::{Conversation, Grammar};

/// What is left unset comes from the model's [`Defaults`](super::Defaults).
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub prompt: Prompt,
    pub sampling: sample::Settings,
    pub max_tokens: Option<usize>,
    /// Besides the default ones.
    pub stop: Vec<String>,
    /// For a chat, the same as [`Conversation::format`].
    pub grammar: Option<Grammar>,
    /// How many replies; 0 counts as 1. Each has the seed of the one before, plus one.
    pub choices: usize,
    pub overflow: Option<Overflow>,
    /// A smaller context than the engine's, for this request alone.
    pub context: Option<usize>,
    /// Neither start from the prefix cache, nor leave anything there.
    pub no_cache: bool,
}

#[derive(Clone, Debug)]
pub enum Prompt {
    Chat(Conversation),
    /// Continued as it is. It gets the model's special tokens, and may spell control tokens.
    Text(String),
    Tokens(Vec<u32>),
}

impl Default for Prompt {
    fn default() -> Self {
        Self::Tokens(Vec::new())
    }
}

/// What happens when the context is too short.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Overflow {
    /// A prompt is refused, and a reply ends.
    #[default]
    Stop,
    /// The older half is forgotten, apart from the first `keep` tokens. `None` keeps the prompt.
    /// At most half the context is kept.
    Shift { keep: Option<usize> },
    /// A prompt is cut as by `Shift`, and a reply ends.
    Truncate { keep: Option<usize> },
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error(
        "{} has {prompt} tokens, and the context holds {context}; shorten it or raise -c",
        index.map_or("the prompt".into(), |index| format!("input {index}"))
    )]
    Overflow {
        prompt: usize,
        context: usize,
        /// Which input of an embedding request.
        index: Option<usize>,
    },
    #[error("too many requests are waiting; try again shortly")]
    QueueFull,
    #[error("{message}")]
    Invalid {
        field: &'static str,
        message: String,
    },
    /// The model is not for this kind of request.
    #[error("{0}")]
    Unsupported(String),
    /// The engine has failed, and takes no more requests.
    #[error("{0}")]
    Failed(String),
}

impl Refusal {
    /// For a request whose inputs follow `count` others.
    pub fn after(mut self, count: usize) -> Self {
        if let Self::Overflow {
            index: Some(index), ..
        } = &mut self
        {
            *index += count;
        }
        self
    }

    /// For `map_err`.
    pub(super) fn of<E: ToString>(field: &'static str) -> impl Fn(E) -> Self {
        move |fault| Self::Invalid {
            field,
            message: fault.to_string(),
        }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Failed(message) => Self::Device(message),
            refusal => Self::Input(refusal.to_string()),
        }
    }
}
