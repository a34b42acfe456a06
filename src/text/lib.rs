//! From conversations and text to token ids, and from token ids back to text.
//!
//! This crate is a part of `kiln-llm`, which pins its exact version. It is not an API of its own.

mod chat;
mod grammar;
mod infill;
mod media;
mod pair;
pub mod sample;
mod stop;
mod template;
mod tokenizer;

pub use chat::{
    Attachment, ChatTemplate, Content, Conversation, Ending, Event, Message, Prepared, Reply,
    StoredTemplate, Tool, ToolCall, ToolChoice, decode_media, is_media_field,
};
pub use grammar::Grammar;
pub use infill::Infill;
pub use media::{MEDIA_MARKER, MediaLayouts, MediaPiece, Part, TextOnly};
pub use pair::PairFormat;
pub use tokenizer::{EncodeOptions, Excess, Tokenizer};
#[cfg(any(fuzzing, test, feature = "fixtures"))]
pub use {chat::samples, tokenizer::fixtures};
