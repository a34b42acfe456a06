//! Kiln compiles a GGUF language model and runs it on any GPU, or on the CPU.
//!
//! ```no_run
#![doc = include_str!("../examples/hello.rs")]
//! ```
//!
//! A [`Model`] takes a [`Request`] and gives a [`Stream`], which ends as a [`Reply`]. It also
//! [embeds](Model::embed), [ranks](Model::rank) and [tokenizes](Model::tokenize). Calls block, and
//! need no async runtime.
//!
//! | Feature | Adds | Brings |
//! |---|---|---|
//! | `gpu` | Vulkan, Metal and DirectX 12 | wgpu |
//! | `hub` | Downloads from Hugging Face | HTTP and TLS, with some C |
//! | `server` | The `kiln serve` command | tokio and axum |
//!
//! All three are on by default. Without them, Kiln is Rust alone and runs on the CPU.

#![warn(missing_docs)]
// What only a feature calls stays compiled without it, so dead code is judged with all of them.
#![cfg_attr(
    not(all(feature = "gpu", feature = "server")),
    allow(dead_code, unused_imports)
)]

mod api;
#[cfg(not(fuzzing))]
// Its comments are the help, which is not Markdown.
#[allow(rustdoc::all)]
#[doc(hidden)]
pub mod cli;
#[cfg(any(fuzzing, test))]
#[doc(hidden)]
pub mod fuzz;

mod load;

#[cfg(all(feature = "server", not(fuzzing)))]
#[doc(hidden)]
pub use api::bindings;
pub use api::{
    CacheType, Canceller, Device, Error, ErrorKind, Event, Finish, Logprobs, Message, Model,
    ModelBuilder, Pooling, Reply, Request, Stream, ToolCall,
};
/// The version whose devices [`ModelBuilder::wgpu`] takes.
#[cfg(feature = "gpu")]
pub use wgpu;
