//! A blocking client for the Hugging Face hub: what a repository holds, and verified downloads.

mod client;
mod download;
mod listing;
#[cfg(test)]
pub mod mock;
mod proxy;
mod retry;

pub use client::Hub;
pub use listing::{RemoteFile, Repository};

#[cfg(test)]
impl mock::Mock {
    pub fn client(&self, timeout: std::time::Duration) -> Hub {
        let mut hub = Hub::new(&self.url, Some(mock::TOKEN), timeout, Default::default()).unwrap();
        hub.pause = std::time::Duration::ZERO;
        hub
    }
}
