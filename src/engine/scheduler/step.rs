//! One forward pass for the running jobs, and what follows from it.

use std::time::{Duration, Instant};

use kiln_base::{Cause, Result};

use super::{Running, Scheduler};
use crate::Reason;
use crate::prefix_cache::common_prefix;
use crate::rows::Rows;
use crate::runtime::Feed;

/// One job's part in a step.
struct Part {
    /// How many of its own tokens it feeds.
    count: usize,
    /// They are its last, so it samples.
    samples: bool,
    /// Guesses at what it will sample, which are fed after them.
    draft: Vec<u32>,
}

impl Part {
    fn tokens(&self) -> usize {
        self.count + self.draft.len()
    }

    fn outputs(&self) -> usize {
        usize::from(self.samples) + self.draft.len()
    }
}

impl Running {
    fn unread(&self) -> usize {
        self.job.tokens.len() - self.sequence.len()
    }

    /// A step ends at a checkpoint.
    fn wants(&self) -> usize {
        let distances = self.checkpoints.iter().map(|at| at - self.sequence.len());
        distances.fold(self.unread(), usize::min)
    }
}

impl Scheduler {
    pub(super) fn run(&mut self) -> Result<()> {
        let mut parts = self.plan();
        // A batch already uses the arithmetic that checking a draft would.
        let speculates = matches!(&self.running[..],
            [alone] if alone.unread() == 1 && alone.job.usage.generated > 0);
        if speculates {
            let bounds = self.runtime.bounds();
            parts[0].draft = (self.speculator).propose(&self.running[0].job, bounds.outputs - 1)?;
        }
        if !self.reserve(&mut parts)? {
            self.retire(0, Err(Cause::CacheTooSmall.into()));
            return Ok(());
        }

        let (started, len) = (Instant::now(), self.running[0].job.tokens.len());
        let ends = self.forward(&parts)?;
        self.account(&parts, started.elapsed());
        if speculates {
            let sampled = &self.running[0].job.tokens[len..];
            (self.speculator).learn(sampled, parts[0].draft.len(), started.elapsed());
        }
        self.pass_checkpoints();
        for (index, end) in ends.into_iter().rev() {
            self.retire(index, end);
        }
        Ok(())
    }

    fn plan(&mut self) -> Vec<Part> {
        for running in &mut self.running {
            if let Some(kept) = running.job.shift() {
                self.runtime.rewind(&mut running.sequence, kept);
                self.may_admit |= !running.checkpoints.is_empty();
                running.checkpoints.clear();
            }
        }
        let wants: Vec<_> = self.running.iter().map(Running::wants).collect();
        let shares = self.shares.divide(&wants).into_iter().zip(&self.running);
        let part = |(count, running): (usize, &Running)| Part {
            count,
            samples: count == running.unread(),
            draft: Vec::new(),
        };
        shares.map(part).collect()
    }

    /// Takes the pages for `parts`, less those of the jobs that it has to preempt. False if even
    /// one job alone finds too few.
    fn reserve(&mut self, parts: &mut Vec<Part>) -> Result<bool> {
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

    /// Returns the jobs that have ended, by their indices.
    fn forward(&mut self, parts: &[Part]) -> Result<Vec<(usize, Result<Reason>)>> {
        let (mut feeds, mut best) = (Vec::new(), Some(1));
        let guessed: Vec<_> = match parts {
            [Part { draft, .. }] if !draft.is_empty() => {
                let Running { job, sequence, .. } = &mut self.running[0];
                self.runtime.mark(sequence)?;
                [&job.tokens[sequence.len()..], draft].concat()
            }
            _ => Vec::new(),
        };
        for (Running { job, sequence, .. }, part) in self.running.iter_mut().zip(parts) {
            if part.samples {
                best = best.zip(job.sampler.best()).map(|(a, b)| a.max(b));
            }
            let own = &job.tokens[sequence.len()..][..part.count];
            feeds.extend((part.count > 0).then_some(Feed {
                sequence,
                tokens: if part.draft.is_empty() { own } else { &guessed },
                outputs: part.outputs(),
            }));
        }
        let mut rows = Rows::step(&mut self.runtime, &mut feeds, best)?;

        let (mut ends, mut row, mut sound) = (Vec::new(), 0, None);
        for (index, (running, part)) in self.running.iter_mut().zip(parts).enumerate() {
            let Running { job, sequence, .. } = running;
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
                // A job that goes on has a token to feed, since its last is not the draft's.
                sound = Some(len + accepted);
            }
            job.usage.drafted += part.draft.len();
            job.usage.accepted += accepted;
            let mut stats = self.status.stats();
            stats.generated_tokens += (job.usage.generated - generated) as u64;
            stats.drafted_tokens += part.draft.len() as u64;
            stats.accepted_tokens += accepted as u64;
        }
        if let Some(len) = sound {
            self.runtime.rewind(&mut self.running[0].sequence, len);
        }
        Ok(ends)
    }

    fn account(&mut self, parts: &[Part], time: Duration) {
        let tokens: usize = parts.iter().map(Part::tokens).sum();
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
                (self.cache).keep(&mut self.runtime, &running.sequence, &running.job.tokens);
            }
            self.may_admit |= running.checkpoints.iter().any(|&at| at <= len);
            running.checkpoints.retain(|&at| at > len);
        }
    }
}
