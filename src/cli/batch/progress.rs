//! How far a batch is: a bar on a terminal, and a line now and then in a log.

use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

const TEMPLATE: &str = "{wide_bar} {human_pos} / {human_len} requests, {eta} left";
const LOG_INTERVAL: Duration = Duration::from_secs(10);

pub struct Tally {
    bar: ProgressBar,
    started: Instant,
    logged: Instant,
}

impl Tally {
    pub fn new(requests: usize) -> Self {
        let style = ProgressStyle::with_template(TEMPLATE).expect("the template is valid");
        let bar = ProgressBar::new(requests as u64).with_style(style);
        Self {
            bar: bar.with_finish(ProgressFinish::AndClear),
            started: Instant::now(),
            logged: Instant::now(),
        }
    }

    /// Counts requests that took no time, and so say nothing about the rest.
    pub fn skip(&self, requests: usize) {
        self.bar.inc(requests as u64);
        self.bar.reset_eta();
    }

    pub fn advance(&mut self) {
        self.bar.inc(1);
        if self.bar.is_hidden() && self.logged.elapsed() >= LOG_INTERVAL {
            self.logged = Instant::now();
            let (done, all) = (self.bar.position(), self.bar.length().unwrap_or_default());
            note!(
                "{done} / {all} requests, {} left",
                HumanDuration(self.bar.eta())
            );
        }
    }

    /// Takes the bar off the terminal while `work` writes there.
    pub fn paused<T>(&self, work: impl FnOnce() -> T) -> T {
        self.bar.suspend(work)
    }

    /// Returns the time that the batch took.
    pub fn finish(&self) -> HumanDuration {
        self.bar.finish_and_clear();
        HumanDuration(self.started.elapsed())
    }
}
