//! Keeps the cache's folder within its limit, by deleting the least recently used files.
//!
//! A file's time of modification is that of its last use, so every process can tell.

use std::fs::File;
use std::time::{Duration, SystemTime};

use kiln_base::files::TEMPORARY_SUFFIX;

use super::Folder;

/// A temporary file that has not been written to for this long is from a process that was killed.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);

/// What the folder held when it was scanned, and what has been added since.
pub struct Space<'a> {
    folder: &'a Folder,
    used: u64,
    /// Each file's time of use, size and name, the oldest last.
    files: Vec<(SystemTime, u64, String)>,
}

impl<'a> Space<'a> {
    pub fn scan(folder: &'a Folder) -> Self {
        let (mut files, mut used) = (Vec::new(), 0);
        for name in folder.listing() {
            let Ok(metadata) = folder.path.join(&name).symlink_metadata() else {
                continue;
            };
            let time = metadata.modified().unwrap_or(SystemTime::UNIX_EPOCH);
            if !name.ends_with(TEMPORARY_SUFFIX) {
                files.push((time, metadata.len(), name));
            } else if time.elapsed().is_ok_and(|age| age > ABANDONED_AFTER) {
                folder.remove(&name);
                continue;
            }
            used += metadata.len();
        }
        // A time in the future would keep its file for ever.
        let now = SystemTime::now();
        files
            .iter_mut()
            .filter(|it| it.0 > now)
            .for_each(|it| it.0 = SystemTime::UNIX_EPOCH);
        files.sort_unstable_by(|a, b| b.cmp(a));
        Self {
            folder,
            used,
            files,
        }
    }

    /// Makes room for `bytes` by deleting files that were last used before `time`. Returns false,
    /// and deletes nothing, if that would not be enough.
    pub fn claim(&mut self, bytes: u64, time: SystemTime) -> bool {
        let (mut kept, mut used) = (self.files.len(), self.used + bytes);
        while used > self.folder.limit {
            match self.files[..kept].last() {
                Some(&(last_used, size, _)) if last_used < time => {
                    (kept, used) = (kept - 1, used - size)
                }
                _ => return false,
            }
        }
        self.files
            .drain(kept..)
            .for_each(|(.., name)| self.folder.remove(&name));
        self.used = used;
        true
    }
}

impl Folder {
    /// Marks a file as used at `time`. Returns false if there is no such file.
    pub(super) fn touch(&self, name: &str, time: SystemTime) -> bool {
        let file = File::options().write(true).open(self.path.join(name));
        file.map(|file| file.set_modified(time)).is_ok()
    }
}
