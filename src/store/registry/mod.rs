//! Pulls models from Ollama's registry, or from another that has its protocol: the download side of
//! the OCI distribution API.

mod client;
mod pull;

pub use client::Registry;
pub use pull::pull;
