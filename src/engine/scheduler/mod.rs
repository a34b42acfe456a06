//! Continuous batching: each step takes the next tokens of every running job.
//!
//! Jobs start when there are pages for their prompts: those of the caller with the fewest running
//! first, and callers with equally many in turn. If the pages run out later, the prefix cache gives
//! its own up, and then the youngest job goes back to the queue.

mod admit;
mod checkpoints;
mod media;
mod shares;
mod slots;
mod step;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use kiln_base::{Error, Result};

use super::Reason;
use super::disk_cache::DiskWriter;
use super::job::Job;
use super::link::EngineStatus;
use super::media::Encoder;
use super::prefix_cache::{PrefixCache, Role};
use super::speculate::{Guesses, Speculator};
use crate::runtime::{Runtime, SequenceState};
use checkpoints::Checkpoint;
use media::MediaQueue;
use shares::TokenBudget;
use slots::Slot;
use step::InFlightStep;

pub use slots::SlotStatus;

pub struct Scheduler {
    pub runtime: Runtime,
    pub cache: PrefixCache,
    pub disk: Option<DiskWriter>,
    speculator: Speculator,
    media: Option<MediaQueue>,
    status: Arc<EngineStatus>,
    /// One for each job that can run at once.
    slots: Vec<Slot>,
    waiting: VecDeque<Job>,
    /// The running jobs, oldest first.
    running: Vec<RunningJob>,
    /// Whether something has happened that may let a waiting job start.
    may_admit: bool,
    /// The last turn that has been given to a caller.
    turns: usize,
    shares: TokenBudget,
}

struct RunningJob {
    job: Job,
    sequence: SequenceState,
    /// The checkpoints that are still ahead.
    checkpoints: Vec<Checkpoint>,
    guesses: Guesses,
}

impl Scheduler {
    pub fn new(
        runtime: Runtime,
        cache: PrefixCache,
        disk: Option<DiskWriter>,
        speculator: Speculator,
        encoder: Option<Encoder>,
        parallel: usize,
        status: Arc<EngineStatus>,
    ) -> Self {
        let scheduler = Self {
            slots: vec![Slot::default(); parallel.min(runtime.bounds().outputs)],
            shares: TokenBudget::new(runtime.bounds().tokens),
            runtime,
            cache,
            disk,
            speculator,
            media: encoder.map(MediaQueue::new),
            status,
            waiting: VecDeque::new(),
            running: Vec::new(),
            may_admit: false,
            turns: 0,
        };
        scheduler.publish();
        scheduler
    }

    pub fn submit(&mut self, jobs: Vec<Job>) {
        self.status.stats().requests += jobs.len() as u64;
        jobs.iter().take(1).for_each(|job| self.send_to_back(job));
        self.waiting.extend(jobs);
        self.may_admit = true;
    }

    /// Gives the job's caller the last turn. That happens when it comes, and when a job of its ends.
    fn send_to_back(&mut self, job: &Job) {
        self.turns += 1;
        job.client.caller.turn().store(self.turns, Relaxed);
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// Admits what it can, starts a step, and does what it can while the device works. It does not
    /// wait for the step, so a thread or an event loop can drive it. Until [`Self::finish_step`]
    /// has the result, nothing else may be called. There is no step if every job is blocked.
    ///
    /// An error from either is the device's, and leaves the scheduler fit only for
    /// [`Self::fail_all`].
    pub fn start_step(&mut self) -> Result<Option<InFlightStep>> {
        self.review_jobs();
        if std::mem::take(&mut self.may_admit) {
            // Admitting may restore a long prefix, which the running replies should not wait for.
            self.deliver();
            self.admit()?;
        }
        self.encode_media();
        let step = self.launch()?;
        match &step {
            Some(step) => self.overlap(step),
            None => {
                self.deliver();
                self.publish();
            }
        }
        Ok(step)
    }

    pub fn finish_step(&mut self, step: InFlightStep) -> Result<()> {
        self.complete(step)?;
        self.publish();
        Ok(())
    }

    /// Sends callers the tokens of the last step. That normally waits until the next step is on the
    /// device, so call this before any other slow work.
    pub fn deliver(&mut self) {
        self.running
            .iter_mut()
            .for_each(|running| running.job.deliver());
    }

    pub fn fail_all(&mut self, cause: &Error) {
        let running = self.running.drain(..).map(|running| running.job);
        for job in running.chain(self.waiting.drain(..)) {
            self.status.stats().failed += 1;
            job.fail(cause.clone());
        }
    }

    /// Whether [`Self::start_step`] should be called again at once, even if it gave no step.
    pub fn may_admit(&self) -> bool {
        self.may_admit
    }

    /// Catches up with what other threads have done to the jobs.
    fn review_jobs(&mut self) {
        let mut has_changed = false;
        let mut review = |job: &mut Job| {
            if job.client.is_cancelled() {
                return Some(Ok(Reason::Cancelled));
            }
            let (was, generated) = ((job.is_paused, job.is_blocked()), job.usage.generated);
            job.is_paused = job.client.caller.is_behind();
            let end = job.poll().transpose();
            has_changed |= was != (job.is_paused, job.is_blocked());
            if let new @ 1.. = job.usage.generated - generated {
                self.status.stats().generated_tokens += new as u64;
            }
            end
        };
        let running: Vec<_> = (self.running.iter_mut().map(|it| review(&mut it.job))).collect();
        let waiting: Vec<_> = self.waiting.iter_mut().map(&mut review).collect();
        self.may_admit |= has_changed;
        for (index, end) in running.into_iter().enumerate().rev() {
            end.into_iter().for_each(|end| self.retire(index, end));
        }
        for (index, end) in waiting.into_iter().enumerate().rev() {
            if let Some(end) = end
                && let Some(job) = self.waiting.remove(index)
            {
                self.conclude(job, end);
            }
        }
    }

    fn retire(&mut self, index: usize, end: Result<Reason>) {
        let job = self.stop(index, end.is_ok());
        self.conclude(job, end);
    }

    fn conclude(&mut self, job: Job, end: Result<Reason>) {
        self.send_to_back(&job);
        self.may_admit = true;
        self.publish();
        self.status.stats().cancelled += u64::from(matches!(end, Ok(Reason::Cancelled)));
        self.status.stats().failed += u64::from(end.is_err());
        match end {
            Ok(reason) => job.finish(reason),
            Err(error) => job.fail(error),
        }
    }

    /// Sends a job back to the queue. It later resumes from the prefix cache, or recomputes its
    /// state.
    fn preempt(&mut self, index: usize) {
        let mut job = self.stop(index, true);
        job.queue_slot.set_running(false);
        job.sampler.rest();
        self.waiting.push_front(job);
        self.status.stats().preemptions += 1;
    }

    fn stop(&mut self, index: usize, is_state_valid: bool) -> Job {
        self.running[index].job.deliver();
        if is_state_valid {
            self.keep(index, Role::ReplyEnd);
        }
        let RunningJob { job, sequence, .. } = self.running.remove(index);
        self.leave_slot(&job, sequence.len());
        self.runtime.end(sequence);
        job
    }

    fn publish(&self) {
        let (pages, mut stats) = (self.runtime.occupancy(), self.status.stats());
        stats.pages = pages.total;
        stats.pages_used = pages.in_use;
        stats.pages_cached = pages.kept;
        stats.host_bytes = self.runtime.host_bytes();
    }
}
