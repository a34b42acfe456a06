//! How slow work tells the user about itself.

use crate::Cause;

/// Receives one task at a time, and notices at any time.
pub trait Progress {
    fn start(&self, _task: &str, _total_bytes: u64) {}
    fn advance(&self, _bytes: u64) {}
    /// The task is over, whether or not it succeeded.
    fn finish(&self) {}
    /// Whether the user has given the work up. A download asks this between reads and retries.
    fn is_cancelled(&self) -> bool {
        false
    }
    /// One line that the user should see.
    fn notice(&self, text: &str);
    /// The work goes on, but less well than it could. A front end adds its own remedy.
    fn warn(&self, cause: &Cause) {
        self.notice(&format!("warning: {}", cause.explain(|_| None)));
    }
}

impl dyn Progress + '_ {
    /// Runs `work` between [`Progress::start`] and [`Progress::finish`].
    pub fn during<T>(&self, task: &str, total_bytes: u64, work: impl FnOnce() -> T) -> T {
        self.start(task, total_bytes);
        let outcome = work();
        self.finish();
        outcome
    }
}

/// Reports nothing.
pub struct Silent;

impl Progress for Silent {
    fn notice(&self, _: &str) {}
}
