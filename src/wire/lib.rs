//! The JSON of requests and replies: the fields that the APIs share, their errors, and OpenAI's chat
//! and text completions. It does no I/O and never waits, so the server and the browser both use it.
//!
//! This crate is a part of `kiln-llm`, which pins its exact version. It is not an API of its own.

#![forbid(unsafe_code)]

pub mod body;
pub mod completion;
mod error;
pub mod fields;
mod frames;
pub mod inputs;
pub mod logprobs;
pub mod openai;
pub mod parts;
mod surrogates;
pub mod timings;

pub use body::{Body, TextOr};
pub use error::{ApiError, ApiResult, Dialect};
pub use frames::{Frames, Framing, StreamEncoder};
pub use surrogates::mend_surrogates;

/// Returns `prefix`, such as `msg_`, followed by 128 bits that cannot be guessed.
pub fn new_id(prefix: &str) -> String {
    let mut bits = [0; 16];
    getrandom::fill(&mut bits).expect("the system has random numbers");
    format!("{prefix}{:032x}", u128::from_le_bytes(bits))
}

pub fn unix_time() -> i64 {
    chrono::Utc::now().timestamp()
}
