//! A model in memory, and the leases that keep it there.

use std::ops::Deref;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use kiln_engine::Engine;
use tokio::sync::Notify;

use super::catalog::Entry;

/// How long a model stays after its last request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeepAlive {
    For(Duration),
    Forever,
}

impl KeepAlive {
    /// A negative time is for ever, as in Ollama and llama.cpp. So is one of decades.
    pub fn from_seconds(seconds: f64) -> Self {
        match seconds {
            0.0..1e9 => Self::For(Duration::from_secs_f64(seconds.abs())),
            _ => Self::Forever,
        }
    }
}

pub struct Resident {
    pub entry: Entry,
    engine: Engine,
    /// The context that it was asked to have. It may have got less, and asking again is no use.
    asked: Option<usize>,
    usage: Mutex<Usage>,
    emptied: Condvar,
}

struct Usage {
    leases: usize,
    last: Instant,
    keep_alive: KeepAlive,
    is_retired: bool,
}

/// While one exists, its model is not unloaded.
pub struct Lease {
    resident: Arc<Resident>,
    released: Arc<Notify>,
}

impl Resident {
    /// It starts out leased, so that it cannot expire before its first request.
    pub(super) fn new(
        entry: Entry,
        engine: Engine,
        asked: Option<usize>,
        keep_alive: KeepAlive,
        released: &Arc<Notify>,
    ) -> (Arc<Self>, Lease) {
        let usage = Mutex::new(Usage {
            leases: 1,
            last: Instant::now(),
            keep_alive,
            is_retired: false,
        });
        let resident = Arc::new(Self {
            entry,
            engine,
            asked,
            usage,
            emptied: Condvar::new(),
        });
        let released = released.clone();
        (resident.clone(), Lease { resident, released })
    }

    pub fn name(&self) -> &str {
        &self.entry.name
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    fn usage(&self) -> MutexGuard<'_, Usage> {
        self.usage.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn lease(self: &Arc<Self>, released: &Arc<Notify>) -> Option<Lease> {
        let mut usage = Some(self.usage()).filter(|usage| !usage.is_retired)?;
        usage.leases += 1;
        let (resident, released) = (self.clone(), released.clone());
        Some(Lease { resident, released })
    }

    pub(super) fn has_context(&self, wanted: Option<usize>) -> bool {
        let info = self.engine.info();
        let wanted = wanted.map(|tokens| tokens.min(info.trained_context));
        wanted <= self.asked.max(Some(info.context))
    }

    pub(super) fn keep_alive(&self, time: KeepAlive) {
        self.usage().keep_alive = time;
    }

    pub(super) fn is_idle(&self) -> bool {
        self.usage().leases == 0
    }

    pub(super) fn last_used(&self) -> Instant {
        self.usage().last
    }

    /// When it is unloaded, if no request comes.
    pub fn expires(&self) -> Option<Instant> {
        let usage = self.usage();
        let since = if usage.leases > 0 {
            Instant::now()
        } else {
            usage.last
        };
        match usage.keep_alive {
            KeepAlive::For(time) => Some(since + time),
            KeepAlive::Forever => None,
        }
    }

    /// Gives no more leases, and blocks until those that are out have ended. If they have not
    /// by `deadline`, it serves on and this is false.
    pub(super) fn retire(&self, deadline: Instant) -> bool {
        let mut usage = self.usage();
        usage.is_retired = true;
        let time = deadline.saturating_duration_since(Instant::now());
        let waited = self
            .emptied
            .wait_timeout_while(usage, time, |usage| usage.leases > 0);
        let (mut usage, _) = waited.unwrap_or_else(PoisonError::into_inner);
        usage.is_retired = usage.leases == 0;
        usage.is_retired
    }
}

impl Deref for Lease {
    type Target = Resident;

    fn deref(&self) -> &Resident {
        &self.resident
    }
}

impl Clone for Lease {
    fn clone(&self) -> Self {
        self.usage().leases += 1;
        let (resident, released) = (self.resident.clone(), self.released.clone());
        Self { resident, released }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut usage = self.usage();
        (usage.leases, usage.last) = (usage.leases - 1, Instant::now());
        if usage.leases == 0 {
            self.emptied.notify_all();
            self.released.notify_one();
        }
    }
}
