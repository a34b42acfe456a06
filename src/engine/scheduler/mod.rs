//! Continuous batching: each step takes the next tokens of every running job.
//!
//! Jobs start in the order they came, when there are pages for their prompts. If the pages run out
//! later, the prefix cache gives its own up, and then the youngest job goes back to the queue.

mod admit;
mod shares;
mod step;

use std::collections::VecDeque;
use std::sync::Arc;

use kiln_base::{Error, Result};

use super::Reason;
use super::job::Job;
use super::link::EngineStatus;
use super::prefix_cache::PrefixCache;
use super::speculate::Speculator;
use crate::runtime::{Runtime, SequenceState};
use shares::TokenBudget;
use step::InFlightStep;

pub struct Scheduler {
    pub runtime: Runtime,
    pub cache: PrefixCache,
    speculator: Speculator,
    status: Arc<EngineStatus>,
    /// The most jobs that run at once.
    parallel: usize,
    waiting: VecDeque<Job>,
    /// The running jobs, oldest first.
    running: Vec<RunningJob>,
    /// Whether something has happened that may let a waiting job start.
    may_admit: bool,
    shares: TokenBudget,
}

struct RunningJob {
    job: Job,
    sequence: SequenceState,
    /// The lengths ahead at which its state goes into the prefix cache.
    checkpoints: Vec<usize>,
}

impl Scheduler {
    pub fn new(
        runtime: Runtime,
        cache: PrefixCache,
        speculator: Speculator,
        parallel: usize,
        status: Arc<EngineStatus>,
    ) -> Self {
        let scheduler = Self {
            parallel: parallel.min(runtime.bounds().outputs),
            shares: TokenBudget::new(runtime.bounds().tokens),
            runtime,
            cache,
            speculator,
            status,
            waiting: VecDeque::new(),
            running: Vec::new(),
            may_admit: false,
        };
        scheduler.publish();
        scheduler
    }

    pub fn submit(&mut self, jobs: Vec<Job>) {
        self.status.stats().requests += jobs.len() as u64;
        self.waiting.extend(jobs);
        self.may_admit = true;
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// Admits what it can, starts a step, and does what it can while the device works. It does not
    /// wait for the step, so a thread or an event loop can drive it. Until [`Self::finish_step`]
    /// has the result, nothing else may be called.
    ///
    /// An error from either is the device's, and leaves the scheduler fit only for
    /// [`Self::fail_all`].
    pub fn start_step(&mut self) -> Result<Option<InFlightStep>> {
        self.drop_cancelled();
        if std::mem::take(&mut self.may_admit) {
            // Admitting may restore a long prefix, which the running replies should not wait for.
            self.deliver();
            self.admit()?;
        }
        let step = if self.running.is_empty() {
            None
        } else {
            self.launch()?
        };
        match &step {
            Some(step) => self.overlap(step),
            None => self.publish(),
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

    fn drop_cancelled(&mut self) {
        while let Some(index) = (self.running.iter()).position(|it| it.job.client.is_cancelled()) {
            self.retire(index, Ok(Reason::Cancelled));
        }
        for _ in 0..self.waiting.len() {
            match self.waiting.pop_front() {
                Some(job) if job.client.is_cancelled() => self.conclude(job, Ok(Reason::Cancelled)),
                job => self.waiting.extend(job),
            }
        }
    }

    fn retire(&mut self, index: usize, end: Result<Reason>) {
        let job = self.stop(index, end.is_ok());
        self.conclude(job, end);
    }

    fn conclude(&mut self, job: Job, end: Result<Reason>) {
        self.may_admit = true;
        self.publish();
        self.status.stats().cancelled += u64::from(matches!(end, Ok(Reason::Cancelled)));
        self.status.stats().failed += u64::from(end.is_err());
        match end {
            Ok(reason) => job.finish(reason),
            Err(error) => job.fail(error),
        }
    }

    /// Sends the youngest job back to the queue. It later resumes from the prefix cache, or
    /// recomputes its state.
    fn preempt(&mut self) {
        let mut job = self.stop(self.running.len() - 1, true);
        job.slot.set_running(false);
        self.waiting.push_front(job);
        self.status.stats().preemptions += 1;
    }

    fn stop(&mut self, index: usize, is_state_valid: bool) -> Job {
        let RunningJob {
            mut job, sequence, ..
        } = self.running.remove(index);
        job.deliver();
        if is_state_valid && job.rules.uses_cache {
            self.cache.keep(&mut self.runtime, &sequence, &job.tokens);
        }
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
