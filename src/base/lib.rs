//! What every part of Kiln needs: the error type, files, threads and progress reports.
//!
//! This crate is a part of `kiln-llm`, which pins its exact version. It is not an API of its own.

mod cause;
mod deep_stack;
pub mod derived;
pub mod encoding;
mod error;
pub mod files;
mod lock;
mod mapping;
pub mod media;
pub mod parallel;
pub mod progress;
mod quote;
pub mod system;

pub use cause::{BufferUse, Cause, ErrorKind, Remedies};
pub use error::{Error, Result};
pub use lock::lock;
pub use quote::{one_line, quoted};
/// `std::time`, but for a browser, where that has no clock.
pub use web_time as time;
