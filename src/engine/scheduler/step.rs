//! One forward pass for the running jobs, and what follows from it.

use std::time::{Duration, Instant};

use kiln_base::{Cause, Result};

use super::{RunningJob, Scheduler};
use crate::Reason;
use crate::prefix_cache::common_prefix;
use crate::runtime::{Feed, Wanted};
use crate::step_logits::StepLogits;

/// One job's part in a step.
struct JobPart {
    /// How many of its own tokens it feeds.
    count: usize,
    /// Whether those are the last of its tokens, so that it samples.
    samples: bool,
    /// The draft tokens, which are fed after its own.
    draft: Vec<u32>,
}

impl JobPart {
    fn tokens(&self) -> usize {
        self.count + self.draft.len()
    }

    fn outputs(&self) -> usize {
        usize::from(self.samples) + self.draft.len()
    }
}

impl RunningJob {
    fn unread(&self) -> usize {
        self.job.tokens.len() - self.sequence.len()
    }

    /// The tokens that it wants to feed next: all that are unread, but none past its next
    /// checkpoint.
    fn wants(&self) -> usize {
        let distances = self.checkpoints.iter().map(|at| at - self.sequence.len());
        distances.fold(self.unread(), usize::min)
    }
}

/// A step that the device has, and whose logits have not been sampled yet.
pub struct InFlightStep {
    /// One for each running job.
    parts: Vec<JobPart>,
    wanted: Wanted,
    speculates: bool,
    started: Instant,
}

impl Scheduler {
    /// Plans a step for the running jobs and starts it, unless the cache cannot hold even one.
    pub(super) fn launch(&mut self) -> Result<Option<InFlightStep>> {
        let mut parts = self.plan();
        // Only a job that decodes alone speculates, since a batch already uses the spare arithmetic
        // that verifying a draft needs.
        let speculates = matches!(&self.running[..], [alone] if alone.unread() == 1 && alone.job.usage.generated > 0);
        if speculates {
            if self.speculator.is_slow() {
                self.deliver();
            }
            let bounds = self.runtime.bounds();
            parts[0].draft = (self.speculator).propose(&self.running[0].job, bounds.outputs - 1)?;
        }
        if !self.reserve(&mut parts)? {
            self.retire(0, Err(Cause::CacheTooSmall.into()));
            return Ok(None);
        }
        let started = Instant::now();
        let wanted = self.submit_parts(&parts)?;
        Ok(Some(InFlightStep {
            parts,
            wanted,
            speculates,
            started,
        }))
    }

    /// The host's work that does not depend on the step's logits.
    pub(super) fn overlap(&mut self, step: &InFlightStep) {
        self.deliver();
        if self.runtime.is_asynchronous() {
            let sampling = self
                .running
                .iter_mut()
                .zip(&step.parts)
                .filter(|(_, part)| part.samples);
            sampling.for_each(|(running, _)| running.job.sampler.prepare());
        }
    }

    /// Waits for the step, samples from it, and retires the jobs that have ended.
    pub(super) fn complete(&mut self, step: InFlightStep) -> Result<()> {
        let len = self.running[0].job.tokens.len();
        let ends = self.sample(&step)?;
        self.account(&step.parts, step.started.elapsed());
        if step.speculates {
            let sampled = &self.running[0].job.tokens[len..];
            (self.speculator).learn(sampled, step.parts[0].draft.len(), step.started.elapsed());
        }
        self.pass_checkpoints();
        for (index, end) in ends.into_iter().rev() {
            self.retire(index, end);
        }
        Ok(())
    }

    fn plan(&mut self) -> Vec<JobPart> {
        for running in &mut self.running {
            if let Some(kept) = running.job.shift() {
                self.runtime.rewind(&mut running.sequence, kept);
                self.may_admit |= !running.checkpoints.is_empty();
                running.checkpoints.clear();
            }
        }
        let wants: Vec<_> = self.running.iter().map(RunningJob::wants).collect();
        let shares = self.shares.divide(&wants).into_iter().zip(&self.running);
        let part = |(count, running): (usize, &RunningJob)| JobPart {
            count,
            samples: count == running.unread(),
            draft: Vec::new(),
        };
        shares.map(part).collect()
    }

    /// Reserves the pages for `parts`, and removes the parts of the jobs that it has to preempt.
    /// Returns false if there are too few even for one job.
    fn reserve(&mut self, parts: &mut Vec<JobPart>) -> Result<bool> {
        let mut index = 0;
        while let Some(part) = parts.get(index) {
            let sequence = &mut self.running[index].sequence;
            if part.count == 0 || self.runtime.reserve(sequence, part.tokens())? {
                index += 1;
            } else if !self.cache.evict(&mut self.runtime) {
                if parts.len() == 1 {
                    return Ok(false);
                }
                self.preempt();
                parts.pop();
            }
        }
        Ok(true)
    }

    fn submit_parts(&mut self, parts: &[JobPart]) -> Result<Wanted> {
        let (mut feeds, mut top_k) = (Vec::new(), Some(1));
        let with_draft: Vec<_> = match parts {
            [JobPart { draft, .. }] if !draft.is_empty() => {
                let RunningJob { job, sequence, .. } = &mut self.running[0];
                self.runtime.mark(sequence)?;
                [&job.tokens[sequence.len()..], draft].concat()
            }
            _ => Vec::new(),
        };
        for (RunningJob { job, sequence, .. }, part) in self.running.iter_mut().zip(parts) {
            if part.samples {
                top_k = top_k.zip(job.sampler.top_k_len()).map(|(a, b)| a.max(b));
            }
            let own = &job.tokens[sequence.len()..][..part.count];
            feeds.extend((part.count > 0).then_some(Feed::new(
                sequence,
                if part.draft.is_empty() {
                    own
                } else {
                    &with_draft
                },
                part.outputs(),
            )));
        }
        let top_k = top_k.filter(|_| parts.iter().any(|part| part.outputs() > 0));
        let wanted = Wanted {
            top_k,
            ..Wanted::default()
        };
        self.runtime.submit(&mut feeds, wanted).map(|()| wanted)
    }

    /// Waits for the logits and samples from them. Returns the jobs that have ended, by their
    /// indices.
    fn sample(&mut self, step: &InFlightStep) -> Result<Vec<(usize, Result<Reason>)>> {
        let (parts, asked_top_k) = (&step.parts, step.wanted.top_k.is_some());
        let count = parts.iter().map(JobPart::outputs).sum();
        let mut rows = StepLogits::wait(&mut self.runtime, count, asked_top_k)?;

        let (mut ends, mut row, mut accepted_len) = (Vec::new(), 0, None);
        for (index, (running, part)) in self.running.iter_mut().zip(parts).enumerate() {
            let RunningJob { job, sequence, .. } = running;
            let (len, generated) = (job.tokens.len(), job.usage.generated);
            if part.count > 0 {
                job.report_prefill(sequence.len());
            }
            if part.samples {
                let end = job.advance(&mut rows, row, &part.draft).transpose();
                ends.extend(end.map(|end| (index, end)));
                row += part.outputs();
            }
            let accepted = common_prefix(&job.tokens[len..], &part.draft);
            if !part.draft.is_empty() {
                // A job that goes on still has a token to feed, since the last one that it sampled
                // is not from the draft.
                accepted_len = Some(len + accepted);
            }
            job.usage.drafted += part.draft.len();
            job.usage.accepted += accepted;
            let mut stats = self.status.stats();
            stats.generated_tokens += (job.usage.generated - generated) as u64;
            stats.drafted_tokens += part.draft.len() as u64;
            stats.accepted_tokens += accepted as u64;
        }
        if let Some(len) = accepted_len {
            self.runtime.rewind(&mut self.running[0].sequence, len);
        }
        Ok(ends)
    }

    fn account(&mut self, parts: &[JobPart], time: Duration) {
        let tokens: usize = parts.iter().map(JobPart::tokens).sum();
        let read = parts.iter().filter(|part| part.count > 1);
        let read: usize = read.map(|part| part.count).sum();
        self.shares.learn(tokens, time);
        let prefill = time.mul_f64(read as f64 / tokens as f64);
        let mut stats = self.status.stats();
        stats.steps += 1;
        stats.prefill_time += prefill;
        stats.decode_time += time.saturating_sub(prefill);
    }

    fn pass_checkpoints(&mut self) {
        for running in &mut self.running {
            let len = running.sequence.len();
            if running.checkpoints.contains(&len) {
                running.job.deliver();
                (self.cache).keep(&mut self.runtime, &running.sequence, &running.job.tokens);
            }
            self.may_admit |= running.checkpoints.iter().any(|&at| at <= len);
            running.checkpoints.retain(|&at| at > len);
        }
    }
}
