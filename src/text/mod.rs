//! From conversations and text to token ids, and from token ids back to text.

mod chat;
mod grammar;
mod infill;
mod pair;
mod stop;
mod template;
mod tokenizer;
mod user_file;

pub use chat::{
    ChatTemplate, Conversation, Ending, Event, Message, Prepared, Reply, Tool, ToolCall, ToolChoice,
};
pub use grammar::Grammar;
pub use infill::Infill;
pub use pair::PairFormat;
pub use tokenizer::{EncodeOptions, Tokenizer};
pub use user_file::{decode_user_file, utf16};
#[cfg(any(fuzzing, test))]
pub use {chat::samples, tokenizer::fixtures};
