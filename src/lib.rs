//! Kiln compiles a GGUF language model and runs it on a GPU or on the CPU.

// The engine is one whole, and the server is the only caller of some of it.
#![cfg_attr(not(feature = "server"), allow(dead_code, unused_imports))]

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
