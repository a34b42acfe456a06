//! The candidate tokens, and the samplers that filter them.

use std::cmp::Ordering;
use std::ops::{Deref, DerefMut};

use crate::sample::TokenLogit;

/// The tokens that can still be sampled, in no particular order.
pub struct Candidates(pub Vec<TokenLogit>);

impl Deref for Candidates {
    type Target = Vec<TokenLogit>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Candidates {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

/// Orders candidates by descending logit. Ties go to the lower id, so what survives does not depend
/// on how it was selected.
pub fn by_logit_descending(a: &TokenLogit, b: &TokenLogit) -> Ordering {
    let by_logit = b.logit.partial_cmp(&a.logit).unwrap_or(Ordering::Equal);
    by_logit.then(a.token.cmp(&b.token))
}

/// Whether a logit is neither NaN nor +∞. A logit of -∞ is valid, and rules its token out.
pub fn is_valid_logit(logit: f32) -> bool {
    logit < f32::INFINITY
}

impl Candidates {
    /// Selects the top `count` of the tokens that `admits` accepts. Returns `None` if a logit is
    /// invalid.
    ///
    /// Whenever twice as many have gathered, the worse half is dropped. The best of those becomes a
    /// threshold, which rejects nearly every later block of logits in a few vector comparisons.
    pub fn select(
        logits: &[f32],
        count: usize,
        mut admits: impl FnMut(u32) -> bool,
    ) -> Option<Self> {
        const BLOCK: usize = 32;
        let count = count.clamp(1, logits.len().max(1));
        let mut kept = Self(Vec::with_capacity(logits.len().min(2 * count)));
        let mut threshold = f32::NEG_INFINITY;
        for (first, block) in (0..).step_by(BLOCK).zip(logits.chunks(BLOCK)) {
            if block
                .iter()
                .fold(true, |all, &logit| all & (logit <= threshold))
            {
                continue;
            }
            for (token, &logit) in (first..).zip(block) {
                if !is_valid_logit(logit) {
                    return None;
                } else if logit > threshold && admits(token) {
                    kept.push(TokenLogit { token, logit });
                    if kept.len() == 2 * count {
                        let (_, best_dropped, _) =
                            kept.select_nth_unstable_by(count, by_logit_descending);
                        threshold = best_dropped.logit;
                        kept.truncate(count);
                    }
                }
            }
        }
        kept.keep_top_k(count);
        Some(kept)
    }

    pub fn keep_top_k(&mut self, count: usize) {
        let count = count.max(1);
        if self.len() > count {
            self.select_nth_unstable_by(count, by_logit_descending);
            self.truncate(count);
        }
    }

    pub fn sort(&mut self) {
        self.sort_unstable_by(by_logit_descending);
    }

    pub fn highest(&self) -> f32 {
        (self.iter().map(|kept| kept.logit)).fold(f32::NEG_INFINITY, f32::max)
    }

    /// Each token with its probability relative to the likeliest.
    pub fn weights(&self) -> impl Iterator<Item = (u32, f32)> {
        let highest = self.highest();
        (self.iter()).map(move |kept| (kept.token, (kept.logit - highest).exp()))
    }

    pub fn probabilities(&self) -> Vec<f64> {
        let mut weights = Vec::from_iter(self.weights().map(|(_, weight)| f64::from(weight)));
        let total: f64 = weights.iter().sum();
        weights.iter_mut().for_each(|weight| *weight /= total);
        weights
    }

    /// Top-p: keeps the fewest tokens whose probabilities add up to `mass`.
    pub fn top_p(&mut self, mass: f32, min_keep: usize) {
        self.keep_mass(self.probabilities(), mass, min_keep);
    }

    /// Applies top-p with the given probabilities. They may add up to less than 1, because less
    /// likely tokens may have been dropped already.
    pub fn keep_mass(&mut self, mut likely: Vec<f64>, mass: f32, min_keep: usize) {
        let (mut missing, sum) = (f64::from(mass), likely.iter().sum::<f64>());
        if sum < missing {
            return;
        }
        // Even together, the tokens under this threshold weigh less than the mass to be dropped, so
        // they need no sorting.
        let threshold = (sum - missing) / likely.len() as f64;
        likely.retain(|&probability| probability >= threshold);
        likely.sort_unstable_by(|a, b| b.total_cmp(a));
        let needed = likely.iter().take_while(|&probability| {
            let is_needed = missing > 0.0;
            missing -= probability;
            is_needed
        });
        self.keep_top_k(needed.count().max(min_keep));
    }

    /// Keeps the tokens whose logit is at most `distance` below the highest.
    pub fn keep_within(&mut self, distance: f32, min_keep: usize) {
        let highest = self.highest();
        let near = self.iter().filter(|kept| highest - kept.logit <= distance);
        self.keep_top_k(near.count().max(min_keep));
    }

    /// Top-nσ (Tang et al., 2024).
    pub fn top_n_sigma(&mut self, deviations: f32) {
        let logits = || self.iter().map(|kept| f64::from(kept.logit));
        let count = self.len() as f64;
        let mean = logits().sum::<f64>() / count;
        let variance = logits().map(|logit| (logit - mean).powi(2)).sum::<f64>() / count;
        self.keep_within(deviations * variance.sqrt() as f32, 1);
    }

    /// Locally typical sampling (Meister et al., 2022): keeps the tokens whose surprise is nearest
    /// to the entropy, up to `mass`.
    pub fn typical(&mut self, mass: f32, min_keep: usize) {
        let probabilities = self.probabilities();
        let expected = entropy(&probabilities);
        let deviation = |probability: f64| (-probability.ln() - expected).abs();
        let ranked = probabilities.iter().zip(self.drain(..));
        let mut ranked = Vec::from_iter(ranked.map(|(&p, kept)| (deviation(p), p, kept)));
        ranked.sort_unstable_by(|a, b| a.0.total_cmp(&b.0).then(by_logit_descending(&a.2, &b.2)));
        let mut sum = 0.0;
        for (_, probability, kept) in ranked {
            self.push(kept);
            sum += probability;
            if sum > f64::from(mass) && self.len() >= min_keep {
                break;
            }
        }
    }

    /// XTC: of the tokens that reach `threshold`, only the least likely stays.
    pub fn xtc(&mut self, threshold: f32, min_keep: usize) {
        let probabilities = self.probabilities().into_iter();
        let reaching = probabilities.filter(|&p| p >= f64::from(threshold)).count();
        if reaching > 1 && self.len() - (reaching - 1) >= min_keep {
            self.select_nth_unstable_by(reaching - 1, by_logit_descending);
            self.drain(..reaching - 1);
        }
    }

    /// Returns the normalised entropy, which runs from 0, when one token is certain, to 1, when all
    /// are equally likely.
    pub fn normalized_entropy(&self) -> f32 {
        (entropy(&self.probabilities()) / (self.len().max(2) as f64).ln()).min(1.0) as f32
    }

    pub fn apply_temperature(&mut self, temperature: f32) {
        if temperature == 0.0 {
            return self.keep_top_k(1);
        }
        // The highest logit is subtracted first, so that a tiny temperature cannot overflow.
        let highest = self.highest();
        (self.iter_mut()).for_each(|kept| kept.logit = (kept.logit - highest) / temperature);
        self.drop_impossible();
    }

    pub fn drop_impossible(&mut self) {
        self.retain(|kept| kept.logit > f32::NEG_INFINITY);
    }
}

fn entropy(probabilities: &[f64]) -> f64 {
    let possible = probabilities.iter().filter(|&&p| p > 0.0);
    possible.map(|p| -p * p.ln()).sum()
}
