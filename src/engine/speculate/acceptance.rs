//! Chooses the length of a draft, from the acceptance rate and the cost of verifying draft tokens.

use std::time::Duration;

/// An exponentially weighted mean that starts from a prior guess.
#[derive(Clone, Copy)]
pub struct AcceptanceRate {
    prior: f64,
    sum: f64,
    weight: f64,
}

impl AcceptanceRate {
    /// The guess counts as this many samples.
    const PRIOR_WEIGHT: f64 = 3.0;
    const DECAY: f64 = 0.98;

    pub fn new(prior: f64) -> Self {
        let (sum, weight) = (0.0, 0.0);
        Self { prior, sum, weight }
    }

    pub fn add(&mut self, sample: f64, weight: f64) {
        self.sum = self.sum * Self::DECAY + sample * weight;
        self.weight = self.weight * Self::DECAY + weight;
    }

    pub fn get(&self) -> f64 {
        (self.sum + self.prior * Self::PRIOR_WEIGHT) / (self.weight + Self::PRIOR_WEIGHT)
    }
}

/// A moving average of a duration, in seconds. One slow run on a busy machine hardly moves it.
#[derive(Clone, Copy, Default)]
pub struct MovingAverageTime(pub Option<f64>);

impl MovingAverageTime {
    pub fn add(&mut self, time: Duration) {
        let time = time.as_secs_f64().max(1e-9);
        self.0 = Some(match self.0 {
            Some(usual) if time > usual => usual + 0.1 * (time - usual).min(usual),
            Some(usual) => usual + 0.3 * (time - usual),
            None => time,
        });
    }
}

/// Yields 1 for each accepted draft token and 0 for the first rejected one. The tokens after that
/// cannot be judged.
pub fn verdicts(guesses: &[u32], sampled: &[u32]) -> impl Iterator<Item = f64> + use<> {
    let accepted = crate::prefix_cache::common_prefix(guesses, sampled);
    let judged = (accepted + 1).min(guesses.len()).min(sampled.len());
    (0..judged).map(move |index| f64::from(index < accepted))
}

/// What drafts cost in steps of a certain number of replies.
pub struct Costs {
    least: usize,
    replies: usize,
    /// The time of a step without a draft.
    plain: MovingAverageTime,
    /// The time that a draft token for each reply adds to a step, as a fraction of `plain`.
    extra: AcceptanceRate,
}

impl Costs {
    /// The prior for what a token adds to a step of one. It lies between a GPU's, which is near 0,
    /// and that of a few CPU cores.
    const PRIOR_EXTRA: f64 = 0.15;
    /// A smaller gain is within the error of the estimates.
    const MIN_SPEEDUP: f64 = 1.05;

    pub fn new(least: usize, replies: usize) -> Self {
        let added = Self::PRIOR_EXTRA * replies as f64;
        Self {
            least,
            replies,
            plain: MovingAverageTime::default(),
            extra: AcceptanceRate::new(added / (1.0 + added - Self::PRIOR_EXTRA)),
        }
    }

    /// Takes note of a step in which all the replies together had `drafted` tokens.
    pub fn learn(&mut self, drafted: usize, time: Duration) {
        match self.plain.0 {
            Some(plain) if drafted > 0 => {
                let each = drafted as f64 / self.replies as f64;
                let extra = (time.as_secs_f64() / plain - 1.0) / each;
                self.extra.add(extra.clamp(0.0, 1.0), each);
            }
            _ if drafted > 0 => {}
            _ => {
                self.plain.add(time);
                // This decays `extra` towards its prior, so that a slow spell does not end drafting
                // for good.
                self.extra.add(0.0, 0.0);
            }
        }
    }

    /// Returns the draft length that gives the most tokens a second. Each draft token is accepted
    /// with its probability in `chances` if those before it were, and takes `seconds` to draft.
    pub fn best_length(&self, chances: impl Iterator<Item = f64>, seconds: f64) -> usize {
        let writing = (self.plain.0).map_or(f64::INFINITY, |plain| seconds / plain);
        let cost = self.extra.get() + writing;
        let (mut best, mut best_gain) = (0, Self::MIN_SPEEDUP);
        let (mut reached, mut tokens) = (1.0, 1.0);
        for (len, chance) in (1..).zip(chances) {
            reached *= chance;
            tokens += reached;
            let gain = tokens / (1.0 + cost * len as f64);
            if gain > best_gain || len <= self.least {
                (best, best_gain) = (len, gain);
            }
        }
        best
    }
}

#[test]
fn drafts_are_long_where_they_hold_and_are_cheap_and_stop_where_they_do_not_pay() {
    let length = |replies: usize, extra: f64, chance: f64| {
        let (mut costs, drafted) = (Costs::new(0, replies), 4 * replies);
        costs.learn(0, Duration::from_secs(1));
        let time = Duration::from_secs_f64(1.0 + drafted as f64 * extra);
        (0..100).for_each(|_| costs.learn(drafted, time));
        costs.best_length([chance; 16].into_iter(), 0.0)
    };
    assert_eq!(length(1, 0.01, 0.95), 16);
    // 1.5 / 1.15, then 1.75 / 1.3, then 1.875 / 1.45.
    assert_eq!(length(1, 0.15, 0.5), 2);
    assert_eq!(length(1, 0.6, 0.5), 0);
    // 1.5 / 1.3, then 1.75 / 1.6.
    assert_eq!(length(2, 0.15, 0.5), 1);
    assert_eq!(length(4, 0.15, 0.5), 0);
}
