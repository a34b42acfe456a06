//! Requests to generate, and the reasons for refusing one.

use kiln_base::{Cause, Error};
use kiln_text::{Conversation, Grammar, Part, sample};

use crate::caller::Caller;
use crate::compile::AdapterScales;

/// A request to generate. What is left unset comes from the model's [`Defaults`](super::Defaults).
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub prompt: Prompt,
    pub sampling: sample::Settings,
    pub max_tokens: Option<usize>,
    /// Until the reply has this many tokens, only a grammar or a limit can end it.
    pub min_tokens: usize,
    /// Stop strings, in addition to the default ones.
    pub stop: Vec<String>,
    /// These end the reply as the model's own end tokens do.
    pub stop_tokens: Vec<u32>,
    /// The reasoning is closed for the model after this many tokens of it.
    pub reasoning_budget: Option<usize>,
    /// What the model is made to write before such an end.
    pub reasoning_budget_message: Option<String>,
    /// For a chat, the same as [`Conversation::format`].
    pub grammar: Option<Grammar>,
    /// The number of replies; 0 counts as 1. Each has the seed of the one before, plus one.
    pub choices: usize,
    pub overflow: Option<Overflow>,
    /// A smaller context than the engine's, for this request alone.
    pub context: Option<usize>,
    /// If set, the request neither reads nor fills the prefix cache.
    pub no_cache: bool,
    /// If set, the request's state stays in memory: it goes neither to the disk nor into a slot.
    pub is_ephemeral: bool,
    /// Whether to report each prompt token's log-probability, with `sampling.n_probs` alternatives.
    pub scores_prompt: bool,
    /// A scale for each of the model's adapters, in place of the ones that it was loaded with.
    pub adapter_scales: Option<AdapterScales>,
    /// The [slot](crate::SlotStatus) that is to remember the sequence. Numbers wrap round.
    pub slot: Option<usize>,
    /// By default each request is a caller of its own.
    pub caller: Option<Caller>,
}

#[derive(Clone, Debug)]
#[allow(
    clippy::large_enum_variant,
    reason = "a request has one, and most are chats"
)]
pub enum Prompt {
    Chat(Conversation),
    /// A text that is continued as it is. It gets the model's special tokens, and may spell control
    /// tokens.
    Text(String),
    /// The same, with pictures or sounds in it.
    Parts(Vec<Part>),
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
        /// How many of its tokens are rows of pictures.
        pictures: usize,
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

    /// Turns a template's complaint that a conversation is too long, which knows no context, into
    /// the usual overflow.
    pub(super) fn in_context(self, context: usize) -> Self {
        match &self {
            Self::Invalid { error, .. } => match error.cause() {
                Some(&Cause::PromptTooLong {
                    tokens, pictures, ..
                }) => Self::Overflow {
                    pictures,
                    prompt: tokens.max(context + 1),
                    context,
                    index: None,
                },
                _ => self,
            },
            _ => self,
        }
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
                pictures,
                context,
                index,
            } => Self::from(Cause::PromptTooLong {
                tokens: prompt,
                pictures,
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
