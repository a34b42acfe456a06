//! A file that is mapped for reading, and what happens when another program changes it.
//!
//! Kiln replaces files by renaming, so it never changes one that is mapped. But `cp` and most
//! downloaders write in place. The mapping then shows the new bytes, or raises SIGBUS where the
//! file has become shorter. So whoever relies on a mapping for long asks [`Mapping::has_changed`]
//! after reading it, and discards the result if it has.

#[cfg(unix)]
mod sigbus;

use std::fs::{File, Metadata};
use std::hash::{DefaultHasher, Hasher};
use std::io;
use std::ops::Deref;
use std::path::Path;
use std::sync::OnceLock;
use std::time::{SystemTime, UNIX_EPOCH};

use memmap2::Mmap;

use crate::{Error, Result};

pub struct Mapping {
    /// It is declared first so that the addresses are given up before they can be mapped again.
    #[cfg(unix)]
    watch: Option<sigbus::Watch>,
    map: Mmap,
    /// The open file and its stamp at the time of mapping. Anonymous memory has none.
    source: Option<(File, Stamp)>,
    /// A hash of some of the bytes, from the first time that [`Self::has_changed`] was asked.
    sample: OnceLock<u64>,
}

/// The number of places, and the bytes at each, that [`Mapping::sample`] reads.
const SAMPLES: usize = 256;
const SAMPLE_BYTES: usize = 64;

pub(crate) struct Stamp {
    /// The length, and the time of the last write. Renaming or unlinking changes neither.
    content: (u64, Option<SystemTime>),
    /// Unix's `ctime`. Unlike that time it cannot be set back, but renaming or `chmod` changes it too.
    status: (i64, i64),
}

impl Stamp {
    fn of(file: &File) -> io::Result<Self> {
        file.metadata().map(Self::from)
    }

    /// Returns `None` if the file has no time.
    pub(crate) fn to_line(&self) -> Option<String> {
        let ((len, written), (seconds, nanoseconds)) = (self.content, self.status);
        let written = written?.duration_since(UNIX_EPOCH).ok()?.as_nanos();
        Some(format!("{len} {written} {seconds}.{nanoseconds:09}"))
    }
}

impl From<Metadata> for Stamp {
    fn from(metadata: Metadata) -> Self {
        #[cfg(unix)]
        let status = {
            use std::os::unix::fs::MetadataExt;
            (metadata.ctime(), metadata.ctime_nsec())
        };
        #[cfg(not(unix))]
        let status = (0, 0);
        let content = (metadata.len(), metadata.modified().ok());
        Self { content, status }
    }
}

/// Maps a regular file for reading.
pub fn map(path: &Path) -> Result<Mapping> {
    // Checked before opening, which would block for ever on a pipe.
    let kind = path.metadata().map_err(Error::io("open", path))?;
    if !kind.is_file() {
        let source = io::Error::other("not a regular file");
        return Err(Error::io("open", path)(source));
    }
    let file = File::open(path).map_err(Error::io("open", path))?;
    let stamp = Stamp::of(&file).map_err(Error::io("open", path))?;
    // SAFETY: every reader of a mapping has to trust other programs not to write to the file. The
    // module's comment says how the damage is contained if one does.
    let map = unsafe { Mmap::map(&file) }.map_err(Error::io("map", path))?;
    Ok(Mapping {
        #[cfg(unix)]
        watch: sigbus::Watch::new(&map),
        map,
        source: Some((file, stamp)),
        sample: OnceLock::new(),
    })
}

/// From now on, a page that has gone from a mapped file reads as zeros instead of ending the
/// process. This installs a signal handler, so it is for a program and not for a library, and only
/// for one that asks [`Mapping::has_changed`]. Windows does not let a mapped file shrink.
pub fn survive_truncation() {
    #[cfg(unix)]
    sigbus::install();
}

/// Starts reading those pages of some mapped bytes that are not in memory, and does not wait for
/// them. Otherwise each fault would read a little, and leave the disk idle until the next.
#[cfg(unix)]
pub fn read_ahead(bytes: &[u8]) {
    /// Linux reads no more for one hint than a disk's read-ahead, which is at least this by default.
    const HINT_BYTES: usize = 128 << 10;
    // SAFETY: it has no preconditions.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let before = bytes.as_ptr().addr() % page;
    let (start, len) = (
        bytes.as_ptr().wrapping_sub(before).cast_mut(),
        before + bytes.len(),
    );
    let (mut resident, hint) = (vec![0u8; len.div_ceil(page)], HINT_BYTES.div_ceil(page));
    // SAFETY: the pages are those of `bytes`, and there is a flag for each. After a failure, none
    // counts as resident.
    unsafe { libc::mincore(start.cast(), len, resident.as_mut_ptr().cast()) };
    for (first, flags) in (0..).step_by(hint).zip(resident.chunks(hint)) {
        if flags.iter().any(|flag| flag & 1 == 0) {
            let from = start.wrapping_add(first * page).cast();
            // SAFETY: this advice changes no content.
            unsafe { libc::madvise(from, flags.len() * page, libc::MADV_WILLNEED) };
        }
    }
}

#[cfg(not(unix))]
pub fn read_ahead(_: &[u8]) {}

impl Mapping {
    /// Whether any read so far may have seen other bytes than the file had when it was mapped.
    pub fn has_changed(&self) -> bool {
        #[cfg(unix)]
        if self.watch.as_ref().is_some_and(sigbus::Watch::has_faulted) {
            return true;
        }
        let Some((file, then)) = &self.source else {
            return false;
        };
        let Some(now) = Stamp::of(file)
            .ok()
            .filter(|now| now.content == then.content)
        else {
            return true;
        };
        // `cp -p` may have written other bytes, and then restored the time.
        let first = *self.sample.get_or_init(|| self.sample());
        now.status != then.status && self.sample() != first
    }

    /// The file's stamp when it was mapped.
    pub(crate) fn stamp(&self) -> Option<&Stamp> {
        self.source.as_ref().map(|(_, stamp)| stamp)
    }

    /// Where `bytes` start, if they are a part of this mapping.
    pub fn offset_of(&self, bytes: &[u8]) -> Option<usize> {
        let offset = bytes.as_ptr().addr().wrapping_sub(self.as_ptr().addr());
        (offset < self.len()).then_some(offset)
    }

    fn sample(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        for part in self.chunks(self.len().div_ceil(SAMPLES).max(1)) {
            hasher.write(&part[..part.len().min(SAMPLE_BYTES)]);
        }
        hasher.finish()
    }

    /// Drops the pages of `bytes` from the process's resident memory, if they are a part of this
    /// file. They are read again if they are touched.
    pub fn release(&self, bytes: &[u8]) {
        #[cfg(not(unix))]
        let _ = bytes;
        #[cfg(unix)]
        if let Some(offset) = self.offset_of(bytes).filter(|_| self.source.is_some()) {
            // SAFETY: the mapping is read-only and backed by the file, so its content stays.
            // Failure only leaves the pages resident.
            let _ = unsafe {
                let advice = memmap2::UncheckedAdvice::DontNeed;
                self.map.unchecked_advise_range(advice, offset, bytes.len())
            };
        }
    }
}

/// Wraps anonymous memory.
impl From<Mmap> for Mapping {
    fn from(map: Mmap) -> Self {
        Self {
            #[cfg(unix)]
            watch: None,
            map,
            source: None,
            sample: OnceLock::new(),
        }
    }
}

impl Deref for Mapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_write_is_noticed_even_if_the_time_is_restored_and_a_rename_is_none() {
        let folder = tempfile::tempdir().unwrap();
        let [old, new] = ["old", "new"].map(|name| folder.path().join(name));
        std::fs::write(&old, vec![7; 1 << 20]).unwrap();
        let (mapping, time) = (
            map(&old).unwrap(),
            old.metadata().unwrap().modified().unwrap(),
        );
        assert!(!mapping.has_changed());
        // File times are as coarse as the kernel's tick.
        std::thread::sleep(std::time::Duration::from_millis(20));
        std::fs::rename(old, &new).unwrap();
        assert!(!mapping.has_changed());
        let mut file = File::options().write(true).open(new).unwrap();
        io::Write::write_all(&mut file, &[8; 1 << 14]).unwrap();
        file.set_modified(time).unwrap();
        assert!(mapping.has_changed());
    }

    #[test]
    fn a_file_that_is_cut_short_reads_as_zeros_and_one_that_is_replaced_stays_whole() {
        survive_truncation();
        let folder = tempfile::tempdir().unwrap();
        let [cut, replaced] = ["cut", "replaced"].map(|name| folder.path().join(name));
        let [cut_map, replaced_map] = [&cut, &replaced].map(|path| {
            std::fs::write(path, vec![7; 1 << 20]).unwrap();
            map(path).unwrap()
        });
        std::fs::write(&cut, []).unwrap();
        crate::files::write(&replaced, &[]).unwrap();
        assert!(cut_map.iter().all(|&byte| byte == 0));
        assert!(cut_map.watch.as_ref().unwrap().has_faulted() && cut_map.has_changed());
        assert!(replaced_map.iter().all(|&byte| byte == 7) && !replaced_map.has_changed());
    }
}
