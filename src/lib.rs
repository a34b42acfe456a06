//! Kiln compiles a GGUF language model and runs it on a GPU or on the CPU.

mod backend;
mod convert;
mod error;
mod files;
mod gguf;
#[cfg(feature = "hub")]
mod hub;
mod progress;
mod quant;
mod sample;
mod store;
mod text;
