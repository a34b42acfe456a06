//! Mirostat (Basu et al., 2020): cuts the tail so that the text's mean surprise meets a target.

use super::candidates::Candidates;

/// Version 1 estimates Zipf's exponent from this many of the likeliest tokens.
const ESTIMATE_FROM: usize = 100;

/// Drops the candidates that are too surprising. `mu` is the most surprise to allow, in bits.
pub fn truncate(candidates: &mut Candidates, version: i64, mu: f32, vocabulary: usize) {
    let mu = f64::from(mu);
    let count = if version == 1 {
        let exponent = zipf_exponent(candidates);
        let excess = exponent - 1.0;
        let share = 1.0 - (vocabulary as f64).powf(-excess);
        (excess * mu.exp2() / share).powf(1.0 / exponent) as usize
    } else {
        let (least, probabilities) = ((-mu).exp2(), candidates.probabilities());
        probabilities.iter().filter(|&&p| p >= least).count()
    };
    candidates.keep_top_k(count);
}

/// A least-squares fit of the drop in logit from each rank to the next.
fn zipf_exponent(candidates: &Candidates) -> f64 {
    let mut best = Candidates(candidates.to_vec());
    best.keep_top_k(ESTIMATE_FROM);
    best.sort();
    let (mut products, mut squares) = (0.0, 0.0);
    for (rank, pair) in (1..).zip(best.windows(2)) {
        let step = (1.0 / f64::from(rank)).ln_1p();
        products += step * f64::from(pair[0].logit - pair[1].logit);
        squares += step * step;
    }
    products / squares
}
