//! Which waiting jobs start, and from what state.

use std::time::Instant;

use kiln_base::Result;
use kiln_ir::PAGE;

use super::{RunningJob, Scheduler};
use crate::job::Job;
use crate::prefix_cache::{Found, common_prefix};

/// The tokens that each job is given room to grow by, so that one that has just started is not
/// preempted at once.
const HEADROOM: usize = PAGE / 2;
/// A shorter shared prefix is not worth waiting for, nor worth a checkpoint.
const MIN_SHARED_PREFIX: usize = PAGE;
/// State that cannot be rewound gets a checkpoint this far before a prompt's end, where the next
/// turn differs if the template rewrites the start of a reply.
const BEFORE_REPLY: usize = 8;
/// It gets another this far before the end, for a new question after the same instructions.
const BEFORE_QUESTION: usize = 128;
/// It also gets one at every multiple of this, for an edit anywhere in the prompt.
const CHECKPOINT_STRIDE: usize = 2048;

impl Scheduler {
    pub(super) fn admit(&mut self) -> Result<()> {
        let mut index = 0;
        while self.running.len() < self.parallel && index < self.waiting.len() {
            if self.awaits_a_prefix(index) {
                index += 1;
                continue;
            }
            let found = self.find(&self.waiting[index]);
            if !self.has_room(&self.waiting[index], found) {
                break;
            }
            if let Some(job) = self.waiting.remove(index) {
                self.start(job, found)?;
            }
        }
        Ok(())
    }

    fn find(&self, job: &Job) -> Found {
        self.cache.find(reusable(job))
    }

    /// Lets a waiting job share the prefix that a running one has in common with it. Returns true
    /// if that prefix has yet to be computed, so that the choices of a request prefill their prompt
    /// only once.
    fn awaits_a_prefix(&mut self, index: usize) -> bool {
        let job = &self.waiting[index];
        let others = (self.running.iter_mut()).filter(|other| other.job.rules.uses_cache);
        let shared = others.map(|other| (common_prefix(&other.job.tokens, reusable(job)), other));
        let Some((len, other)) = shared.rev().max_by_key(|&(len, _)| len) else {
            return false;
        };
        if len < MIN_SHARED_PREFIX || len < self.cache.find(reusable(job)).len + MIN_SHARED_PREFIX {
            return false;
        }
        let is_ahead = other.sequence.len() < len;
        if is_ahead && !other.checkpoints.contains(&len) {
            other.checkpoints.push(len);
        } else if self.runtime.reach(&other.sequence).contains(&len) {
            (self.cache).keep(&mut self.runtime, &other.sequence, &other.job.tokens);
        }
        is_ahead
    }

    fn has_room(&self, job: &Job, found: Found) -> bool {
        let growing =
            (self.running.iter()).map(|it| (&it.sequence, it.job.tokens.len() + HEADROOM));
        let (origin, len) = (self.cache.origin(found), job.tokens.len() + HEADROOM);
        self.running.is_empty() || self.runtime.has_room(growing, origin, len)
    }

    fn start(&mut self, mut job: Job, found: Found) -> Result<()> {
        let now = Instant::now();
        let sequence = match self.cache.resume(&mut self.runtime, found) {
            Some(sequence) => sequence,
            None => self.runtime.begin()?,
        };
        job.slot.set_running(true);
        if job.clock.started.is_none() {
            job.clock.started = Some(now);
            job.usage.cached = sequence.len();
            let mut stats = self.status.stats();
            stats.prompt_tokens += job.usage.prompt as u64;
            stats.cached_tokens += job.usage.cached as u64;
        }
        let checkpoints = match job.rules.uses_cache && self.runtime.forgets() {
            true => checkpoints(sequence.len(), found.shared, job.tokens.len()),
            false => Vec::new(),
        };
        self.running.push(RunningJob {
            job,
            sequence,
            checkpoints,
        });
        Ok(())
    }
}

/// Returns the tokens that may come from the prefix cache. The last token is always computed, for
/// its logits.
fn reusable(job: &Job) -> &[u32] {
    match job.rules.uses_cache {
        true => &job.tokens[..job.tokens.len() - 1],
        false => &[],
    }
}

/// Returns the checkpoints for a prompt that is prefilled from `start` to `end`, and diverges from
/// an earlier one at `fork`.
fn checkpoints(start: usize, fork: usize, end: usize) -> Vec<usize> {
    let last = end.saturating_sub(BEFORE_REPLY);
    let earlier = (CHECKPOINT_STRIDE..end).step_by(CHECKPOINT_STRIDE);
    let earlier = earlier.chain([fork, end.saturating_sub(BEFORE_QUESTION)]);
    let earlier = earlier.filter(|len| (start + MIN_SHARED_PREFIX..last).contains(len));
    earlier.chain((last > start).then_some(last)).collect()
}
