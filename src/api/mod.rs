//! The library's public face. Everything here is promised for good, so it wraps the engine's types
//! and shows none of them.

mod builder;
mod error;
mod message;
mod model;
mod request;
mod stream;

pub use builder::{Device, ModelBuilder, Pooling};
pub use error::{Error, ErrorKind};
pub use message::{Message, ToolCall};
pub use model::Model;
pub use request::Request;
pub use stream::{Canceller, Event, Finish, Reply, Stream};
