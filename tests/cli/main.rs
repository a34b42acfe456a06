//! Drives the `kiln` binary and the library as a user would.

#[cfg(feature = "server")]
mod batch;
mod chat;
mod convert;
mod embed;
mod errors;
mod evaluate;
mod gpu;
mod help;
mod ir;
mod library;
mod llama_flags;
mod logging;
mod logits;
mod media;
mod named;
mod ollama_files;
mod overrides;
mod packed;
mod plans;
mod quantize;
mod real_model;
mod run;
mod store;
mod support;
mod zoo;
