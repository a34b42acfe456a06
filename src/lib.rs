//! Kiln compiles a GGUF language model and runs it on a GPU or on the CPU.

mod backend;
#[doc(hidden)]
pub mod cli;
mod compile;
mod convert;
mod engine;
mod error;
mod evaluate;
mod files;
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
