//! Chooses the next token from a model's logits.

mod bias;
mod candidates;
mod chain;
mod constraint;
mod draw;
mod logits;
mod matcher;
mod mirostat;
mod nucleus;
mod order;
mod prefilter;
mod repetition;
mod settings;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use kiln_base::{Error, Result};

use crate::Tokenizer;
use candidates::Candidates;
use chain::{MAX_TOP_K, Pick, SampleContext, SamplerChain, not_finite};

pub use bias::LogitBias;
pub use constraint::{Constraint, Grammars};
pub use logits::{Logits, TokenLogit};
pub use order::Order;
pub use settings::{Seed, Settings};

/// Chooses the tokens of one sequence.
///
/// A choice depends on the logits, the seed, the position and the tokens chosen so far, and on
/// nothing else, so batching, preemption and speculation cannot change a text.
#[derive(Clone)]
pub struct Sampler {
    chain: Arc<SamplerChain>,
    top_logprobs: Option<usize>,
    constraint: Option<Constraint>,
    /// Mirostat's μ, the most surprise that it allows.
    mu: f32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    pub token: u32,
    pub probabilities: Option<Probabilities>,
}

/// Natural logarithms of the model's own probabilities, before any sampler.
#[derive(Clone, Debug, PartialEq)]
pub struct Probabilities {
    pub logprob: f32,
    /// The likeliest tokens, best first.
    pub top: Vec<(u32, f32)>,
}

/// What the engine imposes on one choice, within the grammar.
#[derive(Clone, Copy, Default)]
pub struct Steering<'a> {
    /// The token to choose, if the grammar allows it.
    pub forced: Option<u32>,
    pub banned: &'a [u32],
}

impl Sampler {
    pub fn new(
        settings: &Settings,
        tokenizer: &Arc<Tokenizer>,
        constraint: Option<Constraint>,
    ) -> Result<Self> {
        settings.check()?;
        let chain = SamplerChain::new(settings.clone().resolve(), tokenizer)?;
        Ok(Self {
            mu: 2.0 * chain.settings.mirostat_tau,
            chain: Arc::new(chain),
            top_logprobs: settings.n_probs,
            constraint,
        })
    }

    pub fn seed(&self) -> u64 {
        self.chain.seed
    }

    /// Whether it follows a grammar, and may therefore take any time over a token.
    pub fn is_constrained(&self) -> bool {
        self.constraint.is_some()
    }

    /// Returns a length of top-k list that is nearly always enough, or `None` if the sampler needs
    /// the whole row.
    pub fn top_k_len(&self) -> Option<usize> {
        let length = (self.chain.top_k_len()).filter(|_| self.top_logprobs.is_none())?;
        let length = self.constraint.as_ref().map_or(length, |_| MAX_TOP_K);
        Some(length.min(self.chain.tokenizer.len()))
    }

    /// Does the work for the next token that needs no logits. It never changes the choice.
    pub fn prepare(&mut self) {
        if let Some(constraint) = &mut self.constraint {
            constraint.precompute_mask();
        }
    }

    /// Chooses the token after `history`, and advances the sampler's state past it. The random draw
    /// is a function of the seed and `position`.
    ///
    /// `None` means that a top-k list was too short, and the whole row is needed.
    pub fn sample(
        &mut self,
        scores: Logits,
        history: &[u32],
        position: usize,
    ) -> Result<Option<Choice>> {
        self.sample_steered(scores, history, position, Steering::default())
    }

    pub fn sample_steered(
        &mut self,
        scores: Logits,
        history: &[u32],
        position: usize,
        steering: Steering,
    ) -> Result<Option<Choice>> {
        let row = match (scores, self.top_logprobs) {
            (Logits::All(logits), _) => self.chain.unpadded(logits),
            (Logits::TopK(_), None) => &[],
            (Logits::TopK(_), Some(_)) => return Ok(None),
        };
        let context = SampleContext {
            history,
            position,
            mu: self.mu,
        };
        let forced = match &mut self.constraint {
            Some(constraint) => (constraint.forced_token())
                .or_else(|| steering.forced.filter(|&token| constraint.allows(token))),
            None => steering.forced,
        };
        let token = match forced {
            Some(token) => token,
            None => match self.pick(scores, context, steering.banned)? {
                Pick::Token { token, surprise } => {
                    let settings = &self.chain.settings;
                    self.mu -= settings.mirostat_eta * (surprise - settings.mirostat_tau);
                    token
                }
                Pick::Unknown => return Ok(None),
                Pick::Nothing if !row.iter().any(|logit| logit.is_finite()) => {
                    return Err(not_finite(position));
                }
                Pick::Nothing => self
                    .constraint
                    .as_ref()
                    .and_then(Constraint::end)
                    .ok_or_else(|| {
                        let fault =
                            "logit_bias rules out every token that could come next; loosen it";
                        Error::Input(fault.into())
                    })?,
            },
        };
        if let Some(constraint) = &mut self.constraint {
            constraint.accept(token)?;
        }
        let report =
            |count| Probabilities::of(token, row, count).ok_or_else(|| not_finite(position));
        Ok(Some(Choice {
            token,
            probabilities: self.top_logprobs.map(report).transpose()?,
        }))
    }

    /// As in llama.cpp, this samples without the grammar first, and applies the grammar only if it
    /// rejects that token.
    fn pick(&mut self, scores: Logits, context: SampleContext, banned: &[u32]) -> Result<Pick> {
        let (chain, is_free) = (&self.chain, |token| !banned.contains(&token));
        let free = match banned {
            [] => chain.pick(scores, context, |_| true)?,
            _ => chain.pick(scores, context, is_free)?,
        };
        let (Some(constraint), &Pick::Token { token, .. }) = (&mut self.constraint, &free) else {
            return Ok(free);
        };
        if constraint.allows(token) {
            return Ok(free);
        }
        let Logits::All(logits) = scores else {
            return chain.pick(scores, context, |token| {
                is_free(token) && constraint.allows(token)
            });
        };
        // A mask is slowest to compute when many tokens are allowed, which is exactly when a top-k
        // list holds enough of them.
        if chain.top_k_len().is_some()
            && let Some(mut list) = Candidates::select(logits, MAX_TOP_K, |_| true)
        {
            list.sort();
            match chain.pick(Logits::TopK(&list), context, |token| {
                is_free(token) && constraint.allows(token)
            })? {
                Pick::Unknown => {}
                pick => return Ok(pick),
            }
        }
        let mask = constraint.mask()?;
        chain.pick(scores, context, |token| {
            is_free(token) && mask.is_allowed(token)
        })
    }

    /// Returns up to `most` tokens that the grammar forces next, and advances past them.
    /// [`Self::sample`] would give the same tokens, at the cost of a forward pass for each.
    pub fn take_forced(&mut self, most: usize) -> Result<Vec<u32>> {
        match (&mut self.constraint, self.top_logprobs) {
            (Some(constraint), None) => constraint.take_forced(most),
            _ => Ok(Vec::new()),
        }
    }

    /// Whether the grammar allows nothing more.
    pub fn is_finished(&self) -> bool {
        (self.constraint.as_ref()).is_some_and(Constraint::is_finished)
    }

    /// Whether the text would conform to the grammar if it ended here.
    pub fn is_complete(&self) -> bool {
        (self.constraint.as_ref()).is_none_or(Constraint::is_complete)
    }
}

impl Probabilities {
    /// Scores `token` and the `count` likeliest. Returns `None` if the logits are not numbers.
    pub fn of(token: u32, logits: &[f32], count: usize) -> Option<Self> {
        let mut best = Candidates::select(logits, count, |_| true)?;
        best.sort();
        let highest = best.first()?.logit;
        let weights = logits
            .iter()
            .map(|logit| f64::from((logit - highest).exp()));
        let total = weights.sum::<f64>().ln() as f32;
        let logprob = |logit: f32| (logit - highest - total).max(f32::MIN);
        let top = best.iter().take(count);
        Some(Self {
            logprob: logprob(*logits.get(token as usize)?),
            top: top.map(|best| (best.token, logprob(best.logit))).collect(),
        })
    }
}
