//! The public API. Everything here is promised for good, so it wraps the engine's types and exposes
//! none of them.

#[cfg(all(feature = "server", not(fuzzing)))]
pub mod bindings;
mod builder;
mod error;
mod message;
mod model;
mod reply;
mod request;
mod stream;

pub use builder::{CacheType, Device, ModelBuilder, Pooling};
pub use error::{Error, ErrorKind};
pub use message::Message;
pub use model::Model;
pub use reply::{Finish, Logprobs, Reply, ToolCall};
pub use request::Request;
pub use stream::{Canceller, Event, Stream};
