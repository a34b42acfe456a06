//! What is remembered of the latest files, since a conversation sends them all again with each turn.

use std::collections::VecDeque;
use std::sync::Arc;

use super::MAX_FILES;
use super::item::MediaItem;

/// A file's item, or why it cannot be decoded.
pub type Decoded = Result<Arc<MediaItem>, String>;

/// The least recently used comes first.
pub struct RecentFiles {
    files: VecDeque<([u8; 32], Decoded)>,
    /// Past this many bytes of pixels and rows, the older items keep only their layouts.
    budget: usize,
}

impl Default for RecentFiles {
    fn default() -> Self {
        Self::with_budget(256 << 20)
    }
}

impl RecentFiles {
    pub fn with_budget(budget: usize) -> Self {
        let files = VecDeque::new();
        Self { files, budget }
    }

    pub fn recall(&mut self, digest: [u8; 32]) -> Option<Decoded> {
        let index = self.files.iter().rposition(|file| file.0 == digest)?;
        let (_, decoded) = self.files.remove(index)?;
        Some(self.keep(digest, decoded))
    }

    /// Makes a file the latest, which stays whole whatever its size, and returns it.
    pub fn keep(&mut self, digest: [u8; 32], decoded: Decoded) -> Decoded {
        if self.files.len() == MAX_FILES {
            self.files.pop_front();
        }
        let mut bytes = decoded.as_ref().map_or(0, |item| item.bytes());
        for item in self.files.iter_mut().rev().flat_map(|file| &mut file.1) {
            bytes += item.bytes();
            if bytes > self.budget && item.bytes() > 0 {
                *item = item.shed();
            }
        }
        self.files.push_back((digest, decoded.clone()));
        decoded
    }

    #[cfg(test)]
    pub fn bytes(&self) -> usize {
        let items = self.files.iter().flat_map(|file| &file.1);
        items.map(|item| item.bytes()).sum()
    }
}
