//! Drafts with a smaller model.

use std::iter::repeat_n;
use std::time::{Duration, Instant};

use kiln_base::{Error, Result};
use kiln_formats::gguf::{Metadata, MetadataValue};

use super::acceptance::{AcceptanceRate, Costs, MovingAverageTime, verdicts};
use crate::job::{DrawRequest, Job};
use crate::media::is_media;
use crate::prefix_cache::common_prefix;
use crate::runtime::{Feed, Runtime, SequenceState, Wanted};
use crate::step_logits::StepLogits;

const PRIOR_ACCEPTANCE_RATE: f64 = 0.65;
/// While drafting does not pay, a short draft after this many steps finds out if that has changed.
const PROBE_EVERY: usize = 48;
const PROBE_LEN: usize = 2;
/// A draft ends at a token that its grammar takes longer over than this.
const GRAMMAR_PATIENCE: Duration = Duration::from_millis(20);

pub struct Drafter {
    runtime: Runtime,
    sequence: SequenceState,
    /// The tokens that `sequence` has been fed.
    read: Vec<u32>,
    draft: Vec<u32>,
    acceptance_rate: AcceptanceRate,
    /// The time to draft one token.
    time: MovingAverageTime,
    steps_without: usize,
}

impl Drafter {
    pub fn new(mut runtime: Runtime) -> Result<Self> {
        Ok(Self {
            sequence: runtime.begin()?,
            runtime,
            read: Vec::new(),
            draft: Vec::new(),
            acceptance_rate: AcceptanceRate::new(PRIOR_ACCEPTANCE_RATE),
            time: MovingAverageTime::default(),
            steps_without: 0,
        })
    }

    pub fn propose(&mut self, job: &Job, most: usize, costs: &Costs) -> Result<Vec<u32>> {
        let chances = repeat_n(self.acceptance_rate.get(), most);
        let len = match costs.best_length(chances, self.time.0.unwrap_or(0.0)) {
            0 if self.steps_without >= PROBE_EVERY => PROBE_LEN.min(most),
            len => len,
        };
        let room = self.runtime.context().saturating_sub(job.tokens.len());
        if len == 0 || room == 0 {
            self.steps_without += 1;
            return Ok(Vec::new());
        }
        self.steps_without = 0;
        self.write(job, len.min(room))?;
        Ok(self.draft.clone())
    }

    /// Drafts up to `len` tokens with a copy of the job's sampler. That has the same penalties,
    /// grammar and random numbers, so the two models agree wherever their probabilities are close.
    fn write(&mut self, job: &Job, len: usize) -> Result<()> {
        let Some(mut sampler) = job.sampler.fork() else {
            return Ok(());
        };
        // The draft model has no projector, so it guesses from the text alone.
        let text = Vec::from_iter(job.tokens.iter().copied().filter(|&it| !is_media(it)));
        let kept = common_prefix(&self.read, &text).min(text.len() - 1);
        self.runtime.rewind(&mut self.sequence, kept);
        self.read = text;
        while self.draft.len() < len && !sampler.grammar.is_finished {
            let (started, unread) = (Instant::now(), &self.read[self.sequence.len()..]);
            if self.runtime.check(self.sequence.len(), unread).is_err() {
                break;
            }
            let tokens = &unread[..unread.len().min(self.runtime.bounds().tokens)];
            let samples = tokens.len() == unread.len();
            let feed = Feed::new(&mut self.sequence, tokens, samples.into());
            let wanted = Wanted {
                top_k: sampler.top_k_len.filter(|_| samples),
                ..Wanted::default()
            };
            self.runtime.submit(&mut [feed], wanted)?;
            let mut rows =
                StepLogits::wait(&mut self.runtime, samples.into(), wanted.top_k.is_some())?;
            if !samples {
                continue;
            }
            let position = job.position() + self.draft.len();
            let request = || DrawRequest {
                position,
                ..DrawRequest::default()
            };
            let deadline = Instant::now() + GRAMMAR_PATIENCE;
            let draw = sampler.sample(&mut rows, 0, &self.read, request, deadline);
            if tokens.len() <= 2 {
                self.time.add(started.elapsed());
            }
            if self.draft.is_empty() {
                self.runtime.mark(&mut self.sequence)?;
            }
            match draw.ok().flatten().map(|draw| draw.choice.token) {
                Some(token) if !job.rules.end_tokens.contains(&token) => {
                    self.read.push(token);
                    self.draft.push(token);
                }
                _ => break,
            }
        }
        Ok(())
    }

    pub fn learn(&mut self, sampled: &[u32]) {
        verdicts(&self.draft, sampled).for_each(|verdict| self.acceptance_rate.add(verdict, 1.0));
        self.draft.clear();
    }
}

/// Checks that the vocabularies match nearly everywhere. Models of one family may pad theirs
/// differently, and name spare tokens differently.
pub fn check_vocabulary(model: &Metadata, draft: &Metadata) -> Result<()> {
    const KEY: &str = "tokenizer.ggml.tokens";
    if let (Some(MetadataValue::StringArray(own)), Some(MetadataValue::StringArray(other))) =
        (model.value(KEY), draft.value(KEY))
    {
        let same = own.iter().zip(other.iter()).filter(|(a, b)| a == b).count();
        if same * 100 >= own.len().max(other.len()) * 99 {
            return Ok(());
        }
    }
    let fault = "the draft model has another vocabulary; use a smaller model of the same family";
    Err(Error::Input(fault.into()))
}
