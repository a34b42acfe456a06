//! A client for the Hugging Face hub.

mod client;
mod listing;
#[cfg(test)]
pub mod mock;
mod search;

pub use client::Hub;
pub use listing::Repository;

#[cfg(test)]
impl mock::Mock {
    pub fn client(&self, timeout: std::time::Duration) -> Hub {
        let mut hub = Hub::new(&self.url, Some(mock::TOKEN), timeout, Default::default()).unwrap();
        hub.client.pause = std::time::Duration::ZERO;
        hub
    }
}
