//! A finished reply, and its parts.

/// A whole reply.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reply {
    /// The answer.
    pub text: String,
    /// What the model thought first, if anything.
    pub reasoning: String,
    /// The tools that it wants run.
    pub tool_calls: Vec<ToolCall>,
    /// Why it ended.
    pub finish: Finish,
    /// The tokens that were generated, without the one that ends a turn.
    pub tokens: Vec<u32>,
    /// One for each of `tokens` if the request [asked for them](crate::Request::logprobs), and
    /// otherwise none.
    pub logprobs: Vec<Logprobs>,
    /// How many tokens the prompt had.
    pub prompt_tokens: usize,
    /// How many of those an earlier request had already computed.
    pub cached_tokens: usize,
}

/// Why a reply ended. Only after `Complete` is it sure to fit its constraint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Finish {
    /// The model ended its turn, perhaps with tool calls.
    Complete,
    /// It wrote a [stop](crate::Request::stop) text.
    Stop,
    /// It reached [`max_tokens`](crate::Request::max_tokens).
    MaxTokens,
    /// The context is full.
    ContextFull,
    /// It was cancelled.
    Cancelled,
}

/// A model's request to run one of the [tools](crate::Request::tool).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// The id to give to [`Message::tool`](crate::Message::tool) with the result.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// A JSON object, unless the reply was cut off inside it.
    pub arguments: String,
}

/// The natural logarithms of the model's own probabilities at one position of a reply, before the
/// sampler or a constraint changes them. Two are equal if their numbers have the same bits.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Logprobs {
    /// The log-probability of the token that was chosen.
    pub logprob: f32,
    /// The likeliest tokens with their log-probabilities, likeliest first.
    pub top: Vec<(u32, f32)>,
}

// `Reply` is `Eq`, which a comparison of floats as numbers would break for NaN.
impl PartialEq for Logprobs {
    fn eq(&self, other: &Self) -> bool {
        let bits = |&(token, logprob): &(u32, f32)| (token, logprob.to_bits());
        self.logprob.to_bits() == other.logprob.to_bits()
            && self.top.iter().map(bits).eq(other.top.iter().map(bits))
    }
}

impl Eq for Logprobs {}
