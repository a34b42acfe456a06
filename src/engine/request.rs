//! Requests to generate, and the reasons for refusing one.

use kiln_base::{Cause, Error};
use kiln_text::{Conversation, Grammar, sample};

/// A request to generate. What is left unset comes from the model's [`Defaults`](super::Defaults).
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub prompt: Prompt,
    pub sampling: sample::Settings,
    pub max_tokens: Option<usize>,
    /// Stop strings, in addition to the default ones.
    pub stop: Vec<String>,
    /// For a chat, the same as [`Conversation::format`].
    pub grammar: Option<Grammar>,
    /// The number of replies; 0 counts as 1. Each has the seed of the one before, plus one.
    pub choices: usize,
    pub overflow: Option<Overflow>,
    /// A smaller context than the engine's, for this request alone.
    pub context: Option<usize>,
    /// If set, the request neither reads nor fills the prefix cache.
    pub no_cache: bool,
}

#[derive(Clone, Debug)]
pub enum Prompt {
    Chat(Conversation),
    /// A text that is continued as it is. It gets the model's special tokens, and may spell control
    /// tokens.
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

/// Why a request was not queued.
#[derive(Clone, Debug)]
pub enum Refusal {
    Overflow {
        prompt: usize,
        context: usize,
        /// Which input of an embedding request is too long.
        index: Option<usize>,
    },
    QueueFull,
    Invalid {
        field: &'static str,
        error: Error,
    },
    /// The model is not for this kind of request.
    Unsupported(Error),
    /// The engine has failed, and takes no more requests.
    Failed(Error),
}

impl Refusal {
    /// Renumbers the input in the refusal, for a request whose inputs follow `count` others.
    pub fn after(mut self, count: usize) -> Self {
        if let Self::Overflow {
            index: Some(index), ..
        } = &mut self
        {
            *index += count;
        }
        self
    }

    /// Returns a function for `map_err` that blames an error on `field`.
    pub(super) fn of(field: &'static str) -> impl Fn(Error) -> Self {
        move |error| Self::Invalid { field, error }
    }

    pub(super) fn invalid(field: &'static str, fault: String) -> Self {
        Self::of(field)(Error::Input(fault))
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Overflow {
                prompt,
                context,
                index,
            } => Self::from(Cause::PromptTooLong {
                tokens: prompt,
                context,
                input: index,
                can_grow: true,
            }),
            Refusal::QueueFull => {
                Self::Input("too many requests are waiting; try again shortly".into())
            }
            Refusal::Invalid { error, .. }
            | Refusal::Unsupported(error)
            | Refusal::Failed(error) => error,
        }
    }
}
