//! Keeps the state of earlier sequences, so that a prompt with the same prefix does not compute it
//! again.
//!
//! Entries share KV cache pages with each other and with running sequences. When pages are needed,
//! the least recently used entry is swapped to host memory, and when that is full, it is dropped.
//! The cache only saves work, so an entry that cannot be stored or restored is dropped too.

use crate::runtime::{ResumePoint, Runtime, SequenceState, Snapshot};

/// The most entries, which bounds the time of a search.
const MAX_ENTRIES: usize = 512;
/// This many checkpoints of recurrent state are kept whatever the memory limit, because a chat
/// needs them between turns.
const MIN_CHECKPOINTS: usize = 4;

pub struct PrefixCache {
    /// The entries, least recently used first.
    entries: Vec<Entry>,
    host_limit: usize,
}

struct Entry {
    tokens: Vec<u32>,
    snapshot: Snapshot,
}

/// The result of a search, which is valid until the cache changes.
#[derive(Clone, Copy, Default)]
pub struct Found {
    entry: Option<usize>,
    /// How many tokens need not be computed.
    pub len: usize,
    /// The longest prefix that some entry shares, even if its state cannot be resumed at that
    /// length.
    pub shared: usize,
}

pub fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl PrefixCache {
    pub fn new(host_limit: usize) -> Self {
        Self {
            entries: Vec::new(),
            host_limit,
        }
    }

    /// Finds the entry that can resume the longest prefix of `tokens`. A tie goes to one that is on
    /// the device.
    pub fn find(&self, tokens: &[u32]) -> Found {
        let mut found = Found::default();
        for (index, entry) in self.entries.iter().enumerate() {
            let len = common_prefix(&entry.tokens, tokens);
            found.shared = found.shared.max(len);
            let is_better = len > found.len || len == found.len && entry.snapshot.holds_pages();
            if len > 0 && is_better && entry.snapshot.reach.contains(&len) {
                (found.entry, found.len) = (Some(index), len);
            }
        }
        found
    }

    pub fn origin(&self, found: Found) -> Option<ResumePoint<'_>> {
        found.entry.map(|index| ResumePoint {
            snapshot: &self.entries[index].snapshot,
            len: found.len,
        })
    }

    pub fn resume(&mut self, runtime: &mut Runtime, found: Found) -> Option<SequenceState> {
        let entry = self.entries.remove(found.entry?);
        let origin = ResumePoint {
            snapshot: &entry.snapshot,
            len: found.len,
        };
        while !runtime.can_resume(origin) && self.evict(runtime) {}
        let sequence = runtime.resume(origin).ok();
        match sequence {
            Some(_) => self.entries.push(entry),
            None => runtime.discard(entry.snapshot),
        }
        sequence
    }

    /// Caches the state of `sequence`, which holds a prefix of `tokens`.
    pub fn keep(&mut self, runtime: &mut Runtime, sequence: &SequenceState, tokens: &[u32]) {
        if sequence.len() == 0 {
            return;
        }
        let (tokens, reach) = (&tokens[..sequence.len()], runtime.reach(sequence));
        let is_as_good = |entry: &Entry| {
            let is_spilled = !entry.snapshot.holds_pages() && entry.snapshot.slot_bytes() == 0;
            !is_spilled
                && entry.snapshot.reach.start() <= reach.start()
                && entry.tokens.starts_with(tokens)
        };
        if let Some(index) = self.entries.iter().position(is_as_good) {
            self.entries[index..].rotate_left(1);
        } else if let Ok(snapshot) = runtime.snapshot(sequence) {
            self.host_limit = (self.host_limit).max(MIN_CHECKPOINTS * snapshot.slot_bytes());
            self.insert(runtime, tokens.to_vec(), snapshot);
            self.trim(runtime);
        }
    }

    /// Adds an entry, and removes those that it makes redundant.
    pub fn insert(&mut self, runtime: &mut Runtime, tokens: Vec<u32>, snapshot: Snapshot) {
        let is_covered = |old: &mut Entry| {
            snapshot.reach.start() <= old.snapshot.reach.start() && tokens.starts_with(&old.tokens)
        };
        for old in self.entries.extract_if(.., is_covered) {
            runtime.discard(old.snapshot);
        }
        if self.entries.len() == MAX_ENTRIES {
            self.forget(runtime, 0);
        }
        self.entries.push(Entry { tokens, snapshot });
    }

    /// Evicts the pages of the least recently used entry that has any. Returns false if none has.
    pub fn evict(&mut self, runtime: &mut Runtime) -> bool {
        let Some(index) = (self.entries.iter()).position(|it| it.snapshot.holds_pages()) else {
            return false;
        };
        let snapshot = &mut self.entries[index].snapshot;
        if runtime.size_of(snapshot) > self.host_limit || runtime.spill(snapshot).is_err() {
            self.forget(runtime, index);
        }
        self.trim(runtime);
        true
    }

    fn trim(&mut self, runtime: &mut Runtime) {
        while runtime.host_bytes() > self.host_limit
            && let Some(index) =
                (self.entries.iter()).position(|it| it.snapshot.holds_host_memory())
        {
            self.forget(runtime, index);
        }
    }

    fn forget(&mut self, runtime: &mut Runtime, index: usize) {
        runtime.discard(self.entries.remove(index).snapshot);
    }
}
