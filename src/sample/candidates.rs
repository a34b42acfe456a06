//! The tokens still in the running. Every filter takes linear time: none sorts.

use std::cmp::Ordering;

/// In no particular order.
pub struct Candidates(Vec<Candidate>);

#[derive(Clone, Copy)]
struct Candidate {
    token: u32,
    /// Relative to the highest, so its exponential cannot overflow.
    logit: f32,
}

/// Ties go to the lower id, so what survives does not depend on how it was selected.
fn likelier_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token))
}

fn mass(candidates: &[Candidate]) -> f64 {
    let weights = candidates.iter().map(|candidate| candidate.logit.exp());
    weights.map(f64::from).sum()
}

impl Candidates {
    /// Whenever 2k have gathered, the worse half goes, and the best of those sets a bar that nearly
    /// every later logit fails in one comparison.
    pub fn top_k(logits: &[f32], highest: f32, k: usize) -> Self {
        let k = if k == 0 {
            logits.len()
        } else {
            k.min(logits.len())
        };
        let mut kept = Self(Vec::with_capacity(logits.len().min(2 * k)));
        let mut bar = f32::NEG_INFINITY;
        for (token, logit) in (0..).zip(logits) {
            let logit = logit - highest;
            if logit > bar {
                kept.0.push(Candidate { token, logit });
                if kept.0.len() == 2 * k {
                    bar = kept.cut_to(k);
                }
            }
        }
        if kept.0.len() > k {
            kept.cut_to(k);
        }
        kept
    }

    /// Returns the highest logit that was dropped.
    fn cut_to(&mut self, count: usize) -> f32 {
        let dropped = self.0.select_nth_unstable_by(count, likelier_first).1.logit;
        self.0.truncate(count);
        dropped
    }

    /// Both keep a run of the likeliest. So once top-p has measured the whole, the cheaper min-p
    /// can go first and leave it less to search.
    pub fn top_p_and_min_p(&mut self, top_p: f32, min_p: f32) {
        let wanted = (top_p < 1.0).then(|| f64::from(top_p) * mass(&self.0));
        let least = min_p.ln();
        self.0.retain(|candidate| candidate.logit >= least);
        if let Some(wanted) = wanted {
            self.keep_mass(wanted);
        }
    }

    /// Bisects for the fewest that weigh `wanted`; the first `short` weigh less.
    fn keep_mass(&mut self, mut wanted: f64) {
        let mut short = 0;
        while self.0.len() - short > 1 {
            let undecided = &mut self.0[short..];
            let half = undecided.len() / 2;
            let likelier = mass(undecided.select_nth_unstable_by(half, likelier_first).0);
            if likelier >= wanted {
                self.0.truncate(short + half);
            } else {
                wanted -= likelier;
                short += half;
            }
        }
    }

    /// Each token with its unnormalised probability.
    pub fn weights(&self, temperature: f32) -> impl Iterator<Item = (u32, f32)> {
        (self.0.iter()).map(move |kept| (kept.token, (kept.logit / temperature).exp()))
    }
}
