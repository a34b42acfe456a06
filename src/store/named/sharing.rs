//! Lets several models have one file, while the folder of each stays whole.

use std::path::PathBuf;

use super::Digest;
use crate::entry::StoreEntry;
use crate::layout::Store;

/// The files in Kiln's store that had this digest when they were stored.
pub fn stored_files(store: &Store, digest: &Digest) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for slot in store.slots() {
        if let Some((entry, _)) = StoreEntry::read(&slot.folder) {
            let has_digest = |name: &&String| {
                entry
                    .digests
                    .get(*name)
                    .is_some_and(|it| *it == digest.to_string())
            };
            let names = entry.all_files().map(|(name, _)| name).filter(has_digest);
            found.extend(names.map(|name| slot.folder.join(name)));
        }
    }
    found
}
