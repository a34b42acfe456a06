//! The GGUF container, and the weight formats that it holds.
//!
//! This crate is a part of `kiln-llm`, which pins its exact version. It is not an API of its own.

pub mod gguf;
pub mod quant;
