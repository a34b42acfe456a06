//! OpenAI's chat and text completions, with the fields that llama.cpp adds to them.

mod chat;
mod chunks;
mod completions;

use kiln_engine::{Engine, Request};

use crate::{ApiResult, Body};

pub use chat::{ChatCompletion, conversation, tools};
pub use chunks::{ChoiceFormat, ChunkEncoder, ResponseOptions};
pub use completions::TextCompletion;

/// A request to an endpoint that generates, as far as it can be read without its model.
pub trait Endpoint: Sized + Send + 'static {
    type Format: ChoiceFormat;

    fn parse(body: &Body) -> ApiResult<(Self, ResponseOptions)>;

    /// Gives the engine's request for each prompt. It may tokenize, and so take long.
    fn prepare(self, engine: &Engine) -> ApiResult<(Vec<Request>, Self::Format)>;
}
