//! Perplexity by llama-perplexity's method, and the distance from a reference model.
//!
//! Only the second half of a chunk is scored, so every prediction has half a context behind it.

use kiln_base::{Error, Result, parallel};
use kiln_engine::runtime::{Feed, Runtime, SequenceState};

use super::OUTPUTS;
use super::score::{Estimate, Prediction};

pub struct Scorer {
    model: Runtime,
    reference: Option<Runtime>,
    threads: usize,
    scores: Vec<Score>,
}

#[derive(serde::Serialize)]
pub struct Report {
    /// The number of tokens that were scored.
    pub tokens: usize,
    pub perplexity: Estimate,
    #[serde(flatten)]
    pub comparison: Option<Comparison>,
}

#[derive(serde::Serialize)]
pub struct Comparison {
    pub reference_perplexity: Estimate,
    pub kl: Estimate,
    pub kl_99th_percentile: f64,
    /// The fraction of the positions at which both models have the same top token.
    pub same_top_token: f64,
}

/// The negative log-likelihood of one token, and its comparison with the reference model.
struct Score {
    surprise: f64,
    reference_score: Option<ReferenceScore>,
}

struct ReferenceScore {
    reference_surprise: f64,
    divergence: f64,
    same_top_token: bool,
}

impl Scorer {
    pub fn new(model: Runtime, reference: Option<Runtime>, threads: usize) -> Result<Self> {
        if model.width() < model.vocabulary() {
            let fault = "the model has fewer logits than tokens";
            return Err(Error::Corrupt(fault.into()));
        } else if reference
            .as_ref()
            .is_some_and(|other| other.width() != model.width())
        {
            let fault =
                "the two models have different numbers of logits; compare files of one model";
            return Err(Error::Input(fault.into()));
        }
        Ok(Self {
            model,
            reference,
            threads,
            scores: Vec::new(),
        })
    }

    pub fn read(&mut self, chunk: &[u32]) -> Result<()> {
        self.model.check(0, chunk)?;
        let (width, half) = (self.model.width(), chunk.len() / 2);
        let mut model = ChunkEvaluator::begin(&mut self.model)?;
        let mut reference = self
            .reference
            .as_mut()
            .map(ChunkEvaluator::begin)
            .transpose()?;
        // The models take turns, since all of a long chunk's logits would not fit in memory.
        for first in (half..chunk.len() - 1).step_by(OUTPUTS) {
            let end = (first + OUTPUTS).min(chunk.len() - 1);
            let logits = model.advance(&chunk[..end], end - first)?;
            let expected = reference
                .as_mut()
                .map(|it| it.advance(&chunk[..end], end - first));
            let expected = expected.transpose()?;
            let score = |row: usize| {
                let columns = row * width..(row + 1) * width;
                let expected = expected.map(|all| &all[columns.clone()]);
                Score::new(&logits[columns], expected, chunk[first + row + 1] as usize)
            };
            parallel::map(self.threads, 0..end - first, score, |scores| {
                let fault = "the logits are NaN or infinite, so the model is damaged";
                let scores: Option<Vec<_>> = scores.collect();
                self.scores
                    .extend(scores.ok_or_else(|| Error::Corrupt(fault.into()))?);
                Ok(())
            })?;
        }
        model.end();
        reference.into_iter().for_each(ChunkEvaluator::end);
        Ok(())
    }

    /// The perplexity of the chunks so far.
    pub fn perplexity(&self) -> Estimate {
        let surprises: Vec<_> = self.scores.iter().map(|score| score.surprise).collect();
        Estimate::perplexity(&surprises)
    }

    pub fn report(&self) -> Report {
        let each = |read: fn(&ReferenceScore) -> f64| -> Vec<f64> {
            self.scores
                .iter()
                .flat_map(|score| &score.reference_score)
                .map(read)
                .collect()
        };
        let mut divergences = each(|it| it.divergence);
        divergences.sort_unstable_by(f64::total_cmp);
        let high = divergences.get(divergences.len() * 99 / 100);
        Report {
            tokens: self.scores.len(),
            perplexity: self.perplexity(),
            comparison: high.map(|&kl_99th_percentile| Comparison {
                reference_perplexity: Estimate::perplexity(&each(|it| it.reference_surprise)),
                kl: Estimate::mean(&divergences),
                kl_99th_percentile,
                same_top_token: Estimate::mean(&each(|it| it.same_top_token.into())).value,
            }),
        }
    }
}

impl Score {
    fn new(logits: &[f32], expected: Option<&[f32]>, next: usize) -> Option<Self> {
        let prediction = Prediction::new(logits)?;
        let reference_score = match expected.map(Prediction::new) {
            None => None,
            Some(expected) => Some(expected.map(|expected| ReferenceScore {
                reference_surprise: expected.surprise(next),
                divergence: expected.divergence(&prediction),
                same_top_token: expected.agrees_with(&prediction),
            })?),
        };
        let surprise = prediction.surprise(next);
        Some(Self {
            surprise,
            reference_score,
        })
    }
}

/// A model that is partway through a chunk.
struct ChunkEvaluator<'a> {
    runtime: &'a mut Runtime,
    sequence: SequenceState,
    logits: Vec<f32>,
}

impl<'a> ChunkEvaluator<'a> {
    fn begin(runtime: &'a mut Runtime) -> Result<Self> {
        Ok(Self {
            sequence: runtime.begin()?,
            runtime,
            logits: Vec::new(),
        })
    }

    /// Reads on to the end of `text`, and gives the logits of its last `outputs` tokens.
    fn advance(&mut self, text: &[u32], outputs: usize) -> Result<&[f32]> {
        self.logits.clear();
        let tokens = &text[self.sequence.len()..];
        let feed = Feed::new(&mut self.sequence, tokens, outputs);
        self.runtime.feed(feed, |row| {
            self.logits.extend_from_slice(row);
            Ok(())
        })?;
        Ok(&self.logits)
    }

    fn end(self) {
        self.runtime.end(self.sequence);
    }
}
