//! Kiln compiles a GGUF language model and runs it on a GPU or on the CPU.

// What only a feature calls stays compiled without it, so dead code is judged with all of them.
#![cfg_attr(
    not(all(feature = "gpu", feature = "server")),
    allow(dead_code, unused_imports)
)]

mod backend;
#[cfg(not(fuzzing))]
#[doc(hidden)]
pub mod cli;
mod compile;
mod convert;
mod engine;
mod error;
mod evaluate;
mod files;
#[cfg(any(fuzzing, test))]
#[doc(hidden)]
pub mod fuzz;
mod gguf;
#[cfg(feature = "hub")]
mod hub;
mod models;
mod parallel;
mod plan;
mod progress;
mod quant;
mod quantize;
mod runtime;
mod sample;
#[cfg(feature = "server")]
mod server;
mod store;
mod text;
