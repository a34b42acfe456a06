//! Top-p and min-p on a whole row, without making a candidate of every token.

use super::candidates::{Candidates, is_valid_logit};
use crate::sample::TokenLogit;

/// The number of floats that the compiler can keep in vector registers.
const LANES: usize = 16;

/// The top-p and min-p filters at the start of a chain without top-k.
#[derive(Clone, Copy)]
pub struct Prefilter {
    /// The mass of top-p, if top-p comes first and so depends on every token's probability.
    pub mass: Option<f32>,
    /// How far below the highest logit min-p reaches.
    pub distance: f32,
}

impl Prefilter {
    /// Returns the tokens that pass both filters, or `None` if a logit is invalid.
    pub fn select(self, logits: &[f32]) -> Option<Candidates> {
        let highest = highest(logits)?;
        if highest == f32::NEG_INFINITY {
            return Some(Candidates(Vec::new()));
        }
        let Some(mass) = self.mass else {
            return Some(within(logits, highest, self.distance));
        };
        let [total, _] = total_weights(logits, highest, highest);
        // Even together, the tokens below this weight add up to less than the mass that top-p
        // drops.
        let lightest = (1.0 - f64::from(mass)) * total / logits.len() as f64;
        const ROUNDING: f32 = 0.01;
        let distance = self.distance.min(ROUNDING - lightest.ln() as f32);
        let mut kept = within(logits, highest, distance);
        let shares = kept.weights().map(|(_, weight)| f64::from(weight) / total);
        kept.keep_mass(shares.collect(), mass, 1);
        Some(kept)
    }
}

/// Returns `None` if a logit is invalid.
#[inline]
pub fn highest(logits: &[f32]) -> Option<f32> {
    let (blocks, rest) = logits.as_chunks::<LANES>();
    let mut lanes = [f32::NEG_INFINITY; LANES];
    for block in blocks {
        for (lane, &logit) in lanes.iter_mut().zip(block) {
            *lane = if logit > *lane { logit } else { *lane };
        }
    }
    let are_valid = logits
        .iter()
        .fold(true, |all, &it| all & is_valid_logit(it));
    are_valid.then(|| (lanes.iter().chain(rest)).fold(f32::NEG_INFINITY, |a, &b| a.max(b)))
}

fn within(logits: &[f32], highest: f32, distance: f32) -> Candidates {
    let is_near = |logit: f32| highest - logit <= distance;
    let mut kept = Vec::new();
    for (first, block) in (0..).step_by(LANES).zip(logits.chunks(LANES)) {
        if block.iter().fold(false, |any, &logit| any | is_near(logit)) {
            let near = (first..).zip(block).filter(|&(_, &logit)| is_near(logit));
            kept.extend(near.map(|(token, &logit)| TokenLogit { token, logit }));
        }
    }
    Candidates(kept)
}

/// Sums the probabilities relative to the likeliest: of all tokens, and of those with a logit over
/// `bar`.
pub fn total_weights(logits: &[f32], highest: f32, bar: f32) -> [f64; 2] {
    // A run is short enough that a sum in single precision loses little.
    const RUN: usize = 256;
    let mut totals = [0.0; 2];
    for run in logits.chunks(RUN) {
        let (blocks, rest) = run.as_chunks::<LANES>();
        let mut last = [f32::NEG_INFINITY; LANES];
        last[..rest.len()].copy_from_slice(rest);
        let (mut all, mut over) = ([0.0; LANES], [0.0; LANES]);
        for block in blocks.iter().chain((!rest.is_empty()).then_some(&last)) {
            for lane in 0..LANES {
                let weight = exp(block[lane] - highest);
                all[lane] += weight;
                over[lane] += if block[lane] > bar { weight } else { 0.0 };
            }
        }
        for (total, lanes) in totals.iter_mut().zip([all, over]) {
            *total += lanes.into_iter().map(f64::from).sum::<f64>();
        }
    }
    totals
}

/// Computes e^x for x ≤ 0, as 2^n · e^r. It has no branch and no call, so a loop of it is
/// vectorised.
#[inline(always)]
fn exp(x: f32) -> f32 {
    /// Adding it rounds to a whole number, which is left in the low bits.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    /// Cody and Waite's split of ln 2: a multiple of the first part is exact.
    const LN_2: (f32, f32) = (355.0 / 512.0, -2.121_944_4e-4);
    /// Below this, e^x is negligible beside 1, and would soon be subnormal.
    const LEAST: f32 = -80.0;
    let x = if x > LEAST { x } else { LEAST };
    let rounded = x * std::f32::consts::LOG2_E + ROUNDER;
    let n = rounded - ROUNDER;
    let r = x - n * LN_2.0 - n * LN_2.1;
    let high = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0));
    let taylor = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * high)));
    taylor * f32::from_bits((rounded.to_bits() + 127) << 23)
}

#[test]
fn exp_is_within_a_few_roundings() {
    for x in (0..8000).map(|step| step as f32 / -100.0) {
        let ratio = f64::from(exp(x)) / f64::from(x).exp();
        assert!((ratio - 1.0).abs() < 4e-7, "{x}");
    }
    assert!(exp(0.0) == 1.0 && exp(f32::NEG_INFINITY) < 1e-34);
}
