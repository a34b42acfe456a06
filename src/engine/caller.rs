//! Whoever makes requests, as the unit that the engine is fair to.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::event::Event;

/// A metered caller's replies pause when it has this many bytes of events left to read, and go on
/// when it has read half of them.
const MAX_BACKLOG_BYTES: usize = 1 << 20;

/// One party among those that share an engine. However many prompts and choices it asks for, it
/// gets one share of the running jobs. Its requests must all go to one engine.
#[derive(Clone, Debug, Default)]
pub struct Caller(Arc<CallerState>);

#[derive(Debug, Default)]
struct CallerState {
    is_metered: bool,
    backlog: AtomicUsize,
    is_paused: AtomicBool,
    /// These two change only under the lock of the engine's statistics.
    jobs: AtomicUsize,
    running: AtomicUsize,
    turn: AtomicUsize,
}

impl Caller {
    /// Makes a caller whose replies pause while it is behind. It has to pass each event that it has
    /// read to [`Self::consume`].
    pub fn metered() -> Self {
        Self(Arc::new(CallerState {
            is_metered: true,
            ..CallerState::default()
        }))
    }

    pub fn consume(&self, event: &Event) {
        self.0.backlog.fetch_sub(event.bytes(), Relaxed);
    }

    pub(crate) fn produce(&self, event: &Event) {
        if self.0.is_metered {
            self.0.backlog.fetch_add(event.bytes(), Relaxed);
        }
    }

    /// Only the engine's thread may call this.
    pub(crate) fn is_behind(&self) -> bool {
        let limit = MAX_BACKLOG_BYTES >> usize::from(self.0.is_paused.load(Relaxed));
        let is_behind = self.0.backlog.load(Relaxed) > limit;
        self.0.is_paused.store(is_behind, Relaxed);
        is_behind
    }

    /// The number of its jobs that wait or run.
    pub(crate) fn jobs(&self) -> &AtomicUsize {
        &self.0.jobs
    }

    /// Its place in the scheduler's round robin, among callers with equal shares.
    pub(crate) fn turn(&self) -> &AtomicUsize {
        &self.0.turn
    }

    pub(crate) fn running(&self) -> &AtomicUsize {
        &self.0.running
    }
}
