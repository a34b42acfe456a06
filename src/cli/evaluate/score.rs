//! What one row of logits says about the token that came next, and about another model's row.

use std::fmt;

/// Logits as a distribution.
pub struct Prediction<'a> {
    logits: &'a [f32],
    top_token: usize,
    /// The log-sum-exp of the logits.
    log_sum_exp: f64,
}

impl<'a> Prediction<'a> {
    /// Returns `None` if a logit is NaN or infinite.
    pub fn new(logits: &'a [f32]) -> Option<Self> {
        let (top_token, &most) = (logits.iter().enumerate()).max_by(|a, b| a.1.total_cmp(b.1))?;
        let total: f64 = logits.iter().map(|x| f64::from((x - most).exp())).sum();
        logits.iter().all(|x| x.is_finite()).then(|| Self {
            logits,
            top_token,
            log_sum_exp: f64::from(most) + total.ln(),
        })
    }

    /// The negative log-likelihood of `token`, in nats.
    pub fn surprise(&self, token: usize) -> f64 {
        self.log_sum_exp - f64::from(self.logits[token])
    }

    /// The Kullback-Leibler divergence of `other` from this, in nats.
    pub fn divergence(&self, other: &Self) -> f64 {
        let term = |token| {
            let own = self.surprise(token);
            f64::from((-own as f32).exp()) * (other.surprise(token) - own)
        };
        (0..self.logits.len()).map(term).sum()
    }

    pub fn agrees_with(&self, other: &Self) -> bool {
        self.top_token == other.top_token
    }
}

#[derive(Clone, Copy, serde::Serialize)]
pub struct Estimate {
    pub value: f64,
    pub standard_error: f64,
}

impl Estimate {
    pub fn mean(samples: &[f64]) -> Self {
        let count = samples.len() as f64;
        let value = samples.iter().sum::<f64>() / count;
        let squares: f64 = samples.iter().map(|x| (x - value).powi(2)).sum();
        let standard_error = (squares / count / (count - 1.0).max(1.0)).sqrt();
        Self {
            value,
            standard_error,
        }
    }

    pub fn perplexity(surprises: &[f64]) -> Self {
        let Self {
            value,
            standard_error,
        } = Self::mean(surprises);
        Self {
            value: value.exp(),
            standard_error: value.exp() * standard_error,
        }
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.value.fmt(f)?;
        f.write_str(" ± ")?;
        self.standard_error.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fair_coin_is_compared_with_a_loaded_one() {
        // Odds of 1:1 and 1:3, as logits that would overflow a plain exponential.
        let (fair, loaded) = ([500.0, 500.0], [-1.0, 3f32.ln() - 1.0]);
        let [fair, loaded] = [&fair, &loaded].map(|logits| Prediction::new(logits).unwrap());
        assert!((loaded.surprise(0) - 4f64.ln()).abs() < 1e-6);
        assert!((fair.divergence(&loaded) - (4f64 / 3.0).ln() / 2.0).abs() < 1e-6);
        assert!(Prediction::new(&[0.0, f32::NAN]).is_none());
    }
}
