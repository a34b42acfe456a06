//! Drafts that a model writes, a token of each in every step.

use kiln_base::Result;
use kiln_base::time::{Duration, Instant};
use kiln_ir::OutputSet;

use super::acceptance::MovingAverageTime;
use crate::job::{DrawRequest, Job, JobSampler};
use crate::runtime::{Feed, Runtime, Wanted};
use crate::step_logits::StepLogits;

/// A draft ends at a token that its grammar takes longer over than this.
const GRAMMAR_PATIENCE: Duration = Duration::from_millis(20);

/// It is sampled with a copy of its job's sampler. That has the same penalties, grammar and random
/// numbers, so the guess holds wherever the probabilities are close to the model's.
pub struct Draft<'a> {
    pub job: &'a Job,
    sampler: JobSampler,
    /// The job's tokens, and then the draft's.
    pub history: Vec<u32>,
    /// How many more tokens it may get.
    pub room: usize,
}

impl<'a> Draft<'a> {
    /// Returns `None` if there is nothing to draft, or the job's sampler is busy.
    pub fn new(job: &'a Job, room: usize) -> Option<Self> {
        if room == 0 || job.sampler.grammar.is_finished {
            return None;
        }
        Some(Self {
            sampler: job.sampler.fork()?,
            history: job.tokens.clone(),
            job,
            room,
        })
    }

    pub fn tokens(&self) -> &[u32] {
        &self.history[self.job.tokens.len()..]
    }

    fn draw(&mut self, rows: &mut StepLogits, row: usize, deadline: Instant) {
        let position = self.job.position() + self.tokens().len();
        let request = || DrawRequest {
            position,
            ..DrawRequest::default()
        };
        let draw = (self.sampler).sample(rows, row, &self.history, request, deadline);
        let token = draw.ok().flatten().map(|draw| draw.choice.token);
        let token = token.filter(|token| !self.job.rules.end_tokens.contains(token));
        self.history.extend(token);
        self.room -= 1;
        if token.is_none() || self.sampler.grammar.is_finished {
            self.room = 0;
        }
    }
}

/// Runs a step in which each of `feeds` gives the logits for one of `drafts`, and extends those.
/// Returns the states that the step gave.
pub fn extend(
    runtime: &mut Runtime,
    (feeds, outputs): (&mut [Feed], OutputSet),
    drafts: &mut [&mut Draft],
    time: &mut MovingAverageTime,
) -> Result<Vec<f32>> {
    let started = Instant::now();
    let top_k = (drafts.iter()).try_fold(1, |most, it| Some(it.sampler.top_k_len?.max(most)));
    runtime.submit(feeds, Wanted { outputs, top_k })?;
    let mut rows = StepLogits::wait(runtime, drafts.len(), top_k.is_some())?;
    let deadline = Instant::now() + GRAMMAR_PATIENCE;
    for (row, draft) in drafts.iter_mut().enumerate() {
        draft.draw(&mut rows, row, deadline);
    }
    // A step that also catches up says little about the others.
    if feeds.iter().all(|feed| feed.tokens.len() <= 2) {
        time.add(started.elapsed());
    }
    Ok(rows.states)
}
