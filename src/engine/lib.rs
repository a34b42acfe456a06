//! The one engine behind every command and the server.
//!
//! An [`Engine`] is a handle to a thread that owns the model. Templates, tokenizing and grammars
//! are the work of the caller's thread, so a heavy request delays no other. The engine's thread
//! runs steps, and passes each request's [`Event`]s to a callback.
//!
//! This crate is a part of `kiln-llm`, which pins its exact version. It is not an API of its own.

mod caller;
pub mod compile;
mod disk_cache;
mod embed;
mod embed_queue;
mod embed_request;
mod event;
mod handle;
mod job;
mod link;
mod load;
pub mod media;
mod model;
pub mod models;
pub mod plan;
mod prefix_cache;
mod prompter;
mod request;
pub mod runtime;
mod saved_state;
mod scheduler;
mod slot_files;
mod speculate;
mod state_format;
mod step_logits;
#[cfg(test)]
mod tests;
pub mod transcription;
mod worker;

pub use caller::Caller;
pub use disk_cache::DiskCacheSettings;
pub use embed::{Embedder, Passage};
pub use embed_queue::Embeddings;
pub use embed_request::{EmbedInput, EmbedRequest, Truncation};
pub use event::{Event, Finish, Reason, Stats, Timings, Usage};
pub use handle::{Engine, EngineInfo, MAX_CHOICES};
pub use link::{Stream, Ticket};
pub use model::{EngineSettings, OpenedModel};
pub use prompter::{Defaults, Prompter};
pub use request::{Overflow, Prompt, Refusal, Request};
pub use saved_state::{Restored, StateFile};
pub use scheduler::SlotStatus;
pub use slot_files::Transfer;
pub use speculate::Speculation;
pub use worker::Worker;
