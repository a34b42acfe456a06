//! When a running job's state goes into the prefix cache.

use kiln_ir::PAGE;

use super::{RunningJob, Scheduler};
use crate::job::Job;
use crate::prefix_cache::{Purpose, Role};
use crate::speculate;

/// A shorter shared prefix is not worth waiting for, nor worth a checkpoint.
pub const MIN_SHARED_PREFIX: usize = PAGE;
/// State that cannot be rewound gets a checkpoint this far before a prompt's end, where the next
/// turn differs if the template rewrites the start of a reply.
const BEFORE_REPLY: usize = 8;
/// It gets another this far before the end, for a new question after the same text.
const BEFORE_QUESTION: usize = 128;
/// It also gets one at every multiple of this, for an edit anywhere in the prompt.
const CHECKPOINT_STRIDE: usize = 2048;

/// A length at which a job's prefill pauses, so that its state can be cached.
#[derive(Clone, Copy)]
pub struct Checkpoint {
    pub len: usize,
    pub role: Role,
}

/// Plans the checkpoints of a job that is prefilled from `start`, and parts from an earlier prompt
/// at `fork`.
pub fn plan(job: &Job, start: usize, fork: usize) -> Vec<Checkpoint> {
    let end = job.tokens.len();
    let last = end.saturating_sub(BEFORE_REPLY);
    let (preamble, user_turn) = match job.rules.landmarks {
        Some(marks) => {
            let (len, shared) = marks.user_turn;
            (marks.preamble, len.saturating_sub(BEFORE_REPLY).min(shared))
        }
        // In a plain text, the best guess is that the first prompt is what later ones extend.
        None => (0, if start < MIN_SHARED_PREFIX { last } else { 0 }),
    };
    let spares = (CHECKPOINT_STRIDE..end).step_by(CHECKPOINT_STRIDE);
    let spares = spares.chain([end.saturating_sub(BEFORE_QUESTION)]);
    let early = spares
        .map(|len| (len, Role::Spare))
        // The next question is likely to be about the same picture.
        .chain([(job.media.end().min(last.saturating_sub(1)), Role::Fork)])
        .chain([(fork, Role::Fork), (preamble, Role::Preamble)])
        .filter(|(len, _)| (start + MIN_SHARED_PREFIX..last).contains(len));
    let late = [(user_turn, Role::UserTurn), (last, Role::PromptEnd)];
    let late = late
        .into_iter()
        .filter(|(len, _)| (start + 1..=last).contains(len));
    early
        .chain(late)
        .map(|(len, role)| Checkpoint { len, role })
        .collect()
}

impl Scheduler {
    /// Caches the state of a running job, in memory and on disk.
    pub(super) fn keep(&mut self, index: usize, role: Role) {
        let RunningJob { job, sequence, .. } = &mut self.running[index];
        // If the device has failed, the next step reports it.
        if !job.rules.uses_cache
            || sequence.len() == 0
            || speculate::catch_up(&mut self.runtime, job, sequence, 0).is_err()
        {
            return;
        }
        let prefix = job.prefix(sequence.len());
        let stem = match role {
            Role::ReplyEnd => sequence.len().min(job.usage.prompt),
            _ => sequence.len(),
        };
        (self.cache).keep(&mut self.runtime, sequence, prefix, Purpose { role, stem });
        if let Some(disk) = self.disk.as_ref().filter(|_| job.rules.may_persist) {
            // A checkpoint is large, and these two would save too little to be worth its write.
            let is_minor = matches!(role, Role::Spare | Role::ReplyEnd);
            disk.offer(prefix, self.runtime.forgets() && !is_minor);
        }
    }

    /// Caches the state of a job whose step has fed `count` tokens, if it has come to a checkpoint.
    pub(super) fn pass_checkpoints(&mut self, index: usize, count: usize) {
        let running = &mut self.running[index];
        let len = running.sequence.len();
        let passed: Vec<_> = (running.checkpoints.extract_if(.., |it| it.len <= len)).collect();
        self.may_admit |= !passed.is_empty();
        let role = passed
            .iter()
            .filter(|it| it.len == len)
            .map(|it| it.role)
            .max();
        // The disk gets a prompt page by page, so that it has nearly all by the first token.
        let has_new_page = count > 1 && len % PAGE < count && running.job.usage.generated <= 1;
        let feeds_disk = has_new_page && self.disk.is_some() && !self.runtime.forgets();
        if let Some(role) = role.or(feeds_disk.then_some(Role::PromptEnd)) {
            running.job.deliver();
            self.keep(index, role);
        }
    }
}
