//! How much work goes into one submission. Drivers reset a device that is busy with one for two
//! seconds, but every cut leaves a fast device idle, and a sliced dispatch underfilled.

use std::time::Duration;

/// The time that a submission aims at. Attention in f32 may be twenty times slower for each
/// multiply-add than the matrix units that were timed, and the aim leaves room for that.
const AIM: Duration = Duration::from_millis(50);

/// A step of fewer multiply-adds is bound by latency or by memory, and says little about the rate.
const MIN_SAMPLE: u64 = 1 << 31;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pace {
    /// The most multiply-adds in one submission of a prefill.
    pub submission_work: u64,
}

impl Default for Pace {
    /// Until a step has been timed, the limit takes a third of a second on a weak integrated GPU.
    fn default() -> Self {
        Self {
            submission_work: 1 << 36,
        }
    }
}

impl Pace {
    /// Takes note that a prefill's `work` was done within `elapsed`. Time that the host spent on
    /// other things only makes the limit more careful.
    pub fn observe(&mut self, work: u64, elapsed: Duration) {
        if work >= MIN_SAMPLE {
            let measured = (work as f64 * AIM.div_duration_f64(elapsed)) as u64;
            // One lucky step must not lift the limit far.
            let most = self.submission_work.saturating_mul(16);
            self.submission_work = measured.min(most).max(MIN_SAMPLE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_follows_the_rate_at_once_downwards_and_in_steps_upwards() {
        let mut pace = Pace::default();
        let mut after = |work, millis| {
            pace.observe(work, Duration::from_millis(millis));
            pace.submission_work
        };
        assert_eq!(after(1 << 20, 1000), 1 << 36);
        assert_eq!(after(1 << 42, 25), 1 << 40);
        assert_eq!(after(1 << 42, 25), 1 << 43);
        assert_eq!(after(1 << 42, 0), 1 << 47);
        assert_eq!(after(1 << 36, 200), 1 << 34);
        assert_eq!(after(1 << 36, 400_000), MIN_SAMPLE);
    }
}
