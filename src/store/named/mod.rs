//! Models that have a name and settings of their own, as Ollama's do: those in its store, those
//! pulled from its registry, and those that the user creates.

mod create;
mod damaged;
mod digest;
pub(crate) mod manifest;
mod modelfile;
mod name;
mod ollama_store;
mod parameters;
mod settings;
pub(crate) mod sharing;
#[cfg(test)]
mod tests;
mod uploads;

pub use create::{Blueprint, Input, copy, create};
pub use damaged::DamagedModel;
pub use digest::Digest;
pub use modelfile::Modelfile;
#[cfg(feature = "hub")]
pub(crate) use name::DEFAULT_HOST;
pub use name::OllamaName;
pub(crate) use ollama_store::Ollama;
pub use settings::ModelSettings;
pub use uploads::{expire_uploads, has_upload, receive_upload};
