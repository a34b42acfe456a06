//! Blocking HTTP for the hub and for registries: proxies, redirects, retries and verified downloads.

mod client;
mod download;
mod proxy;
mod retry;

pub use client::{Client, Service, header_text};
pub use download::{Hash, RemoteFile};
pub use proxy::Proxies;
pub use retry::RequestFailure;
