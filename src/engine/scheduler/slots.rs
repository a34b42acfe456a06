//! Slots, by which llama.cpp's clients refer to a sequence after its request has ended.
//!
//! In llama.cpp a slot owns a part of the KV cache. Here all sequences share the cache, so a slot is
//! only a bookmark: it remembers the last sequence that ran under its number, whose state the prefix
//! cache has for as long as there is room.

use kiln_base::time::Instant;

use super::Scheduler;
use crate::job::Job;
use crate::prefix_cache::OwnedPrefix;

#[derive(Clone, Default)]
pub struct Slot {
    last: OwnedPrefix,
    used: Option<Instant>,
}

/// What can be said of a slot without giving any of its text away.
#[derive(Clone, Copy, Debug, Default)]
pub struct SlotStatus {
    pub is_running: bool,
    /// The length of the sequence that it runs or remembers.
    pub tokens: usize,
    /// The tokens of the running reply so far, and how many more its limit allows.
    pub generated: usize,
    pub remaining: Option<usize>,
}

impl Scheduler {
    pub fn slot_statuses(&self) -> Vec<SlotStatus> {
        let status = |(id, slot): (usize, &Slot)| match self.job_in(id) {
            Some(job) => SlotStatus {
                is_running: true,
                tokens: job.tokens.len(),
                generated: job.usage.generated,
                remaining: Some(job.rules.max_tokens)
                    .filter(|&limit| limit < usize::MAX)
                    .map(|limit| limit - job.usage.generated),
            },
            None => SlotStatus {
                tokens: slot.last.tokens.len(),
                ..SlotStatus::default()
            },
        };
        self.slots.iter().enumerate().map(status).collect()
    }

    pub fn remembered(&self, id: usize) -> OwnedPrefix {
        self.slots[id % self.slots.len()].last.clone()
    }

    pub fn remember(&mut self, id: usize, last: OwnedPrefix) {
        let (id, used) = (id % self.slots.len(), Some(Instant::now()));
        self.slots[id] = Slot { last, used };
    }

    /// Forgets a slot's sequence and its state in memory. Returns the sequence, and how much of it
    /// another slot has too.
    pub fn erase_slot(&mut self, id: usize) -> (OwnedPrefix, usize) {
        let id = id % self.slots.len();
        let erased = std::mem::take(&mut self.slots[id]).last;
        let others = || self.slots.iter().map(|slot| slot.last.borrow());
        let shared = others().map(|other| other.common(erased.borrow())).max();
        if !erased.tokens.is_empty() {
            self.cache
                .erase(&mut self.runtime, erased.borrow(), |entry| {
                    others().any(|other| other.starts_with(entry))
                });
            self.publish();
        }
        (erased, shared.unwrap_or(0))
    }

    fn job_in(&self, id: usize) -> Option<&Job> {
        (self.running.iter().map(|it| &it.job)).find(|job| job.slot == Some(id))
    }

    /// Unless the request names a slot, it gets the free one that remembers most of its prompt, or
    /// else the least recently used.
    pub(super) fn choose_slot(&self, job: &Job) -> usize {
        let prompt = job.prefix(job.tokens.len());
        let free = (0..self.slots.len()).filter(|&id| self.job_in(id).is_none());
        let choose = || {
            free.min_by_key(|&id| {
                let Slot { last, used } = &self.slots[id];
                let shared = Some(prompt.common(last.borrow()));
                let shared = shared.filter(|len| 2 * len > prompt.tokens.len());
                (std::cmp::Reverse(shared), *used)
            })
        };
        job.rules.slot.or_else(choose).unwrap_or(0) % self.slots.len()
    }

    pub(super) fn leave_slot(&mut self, job: &Job, len: usize) {
        if let Some(id) = job.slot {
            let len = if job.rules.may_persist { len } else { 0 };
            self.remember(id, job.prefix(len).to_owned());
        }
    }
}
