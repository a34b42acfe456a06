//! Copies of pages and slots in the host's memory, and their total size.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};

#[derive(Default)]
pub struct HostMemory {
    total: Arc<AtomicUsize>,
}

/// A page or a slot in host memory. Snapshots with a common prefix share these, as they shared the
/// pages.
pub struct HostCopy {
    pub bytes: Box<[u8]>,
    /// Where the content last was on the device.
    last_page: AtomicU32,
    total: Arc<AtomicUsize>,
}

impl HostMemory {
    pub fn hold(&self, bytes: Vec<u8>) -> Arc<HostCopy> {
        self.total.fetch_add(bytes.len(), Relaxed);
        Arc::new(HostCopy {
            bytes: bytes.into(),
            last_page: AtomicU32::new(0),
            total: self.total.clone(),
        })
    }

    pub fn bytes(&self) -> usize {
        self.total.load(Relaxed)
    }
}

impl HostCopy {
    pub fn last_page(&self) -> u32 {
        self.last_page.load(Relaxed)
    }

    pub fn set_last_page(&self, page: u32) {
        self.last_page.store(page, Relaxed);
    }
}

impl Drop for HostCopy {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes.len(), Relaxed);
    }
}
