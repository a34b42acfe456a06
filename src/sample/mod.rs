//! Chooses the next token from a model's logits.
//!
//! The filters run in llama.cpp's order: top-k, top-p, min-p, and only then the temperature.

mod candidates;
mod draw;
#[cfg(test)]
mod tests;

use crate::error::{Error, Result};
use candidates::Candidates;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SamplerOptions {
    /// 0 always takes the likeliest token.
    pub temperature: f32,
    /// Keep this many of the likeliest tokens. 0 keeps all.
    pub top_k: usize,
    /// Keep the fewest tokens whose probabilities add up to this. 1 keeps all.
    pub top_p: f32,
    /// Keep the tokens with at least this fraction of the best one's probability. 0 keeps all.
    pub min_p: f32,
    pub seed: u64,
}

impl Default for SamplerOptions {
    /// llama.cpp's defaults, which include a new seed each time.
    fn default() -> Self {
        Self {
            temperature: 0.8,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.05,
            seed: fastrand::u64(..),
        }
    }
}

pub struct Sampler {
    options: SamplerOptions,
}

impl Sampler {
    pub fn new(options: SamplerOptions) -> Result<Self> {
        let ranges = [
            (
                "the temperature",
                options.temperature,
                f32::MAX,
                "0 or more",
            ),
            ("top-p", options.top_p, 1.0, "0 to 1"),
            ("min-p", options.min_p, 1.0, "0 to 1"),
        ];
        for (name, value, most, range) in ranges {
            if !(0.0..=most).contains(&value) {
                return Err(Error::Input(format!(
                    "{name} cannot be {value}; use {range}"
                )));
            }
        }
        Ok(Self { options })
    }

    /// The choice depends on the seed and on `position` and on no earlier call, so neither batching
    /// nor discarded draft tokens can change a text. A logit of -∞ rules its token out.
    pub fn sample(&self, logits: &[f32], position: usize) -> Result<u32> {
        let options = &self.options;
        let (best, highest) = likeliest(logits).ok_or_else(|| {
            Error::Device(format!(
                "the model's logits at position {position} are not finite numbers; \
                 try another --device, or download the model again"
            ))
        })?;
        if options.temperature == 0.0 {
            return Ok(best);
        }
        let mut candidates = Candidates::top_k(logits, highest, options.top_k);
        candidates.top_p_and_min_p(options.top_p, options.min_p);
        let weights = candidates.weights(options.temperature);
        Ok(draw::draw(weights, options.seed, position).unwrap_or(best))
    }
}

/// The first of the highest logits. `None` if any is NaN, or the highest is infinite.
fn likeliest(logits: &[f32]) -> Option<(u32, f32)> {
    // Passes without an early exit, which the compiler can vectorise.
    let any_nan = logits.iter().fold(false, |any, logit| any | logit.is_nan());
    let highest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let best = logits.iter().position(|&logit| logit == highest)?;
    (!any_nan && highest.is_finite()).then_some((best as u32, highest))
}
