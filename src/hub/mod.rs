//! A blocking client for the Hugging Face hub: what a repository holds, and verified downloads.

mod client;
mod download;
mod listing;
#[cfg(test)]
pub mod mock;
mod retry;
mod tags;

pub use client::Hub;
pub use listing::{RemoteFile, Repository};
pub use tags::Ggufs;
