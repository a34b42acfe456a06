//! A model in memory, and the leases that keep it there.

use std::ops::Deref;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use kiln_engine::Engine;
use tokio::sync::Notify;

use super::catalog::CatalogEntry;

/// How long a model stays after its last request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeepAlive {
    For(Duration),
    Forever,
}

impl KeepAlive {
    /// A negative time means for ever, as in Ollama and llama.cpp. So does a time of decades.
    pub fn from_seconds(seconds: f64) -> Self {
        match seconds {
            0.0..1e9 => Self::For(Duration::from_secs_f64(seconds.abs())),
            _ => Self::Forever,
        }
    }
}

/// How long a request waits for a busy model to make room: until a deadline, or until it is dropped
/// because its client has left.
pub struct Patience {
    deadline: Instant,
    waiter: Weak<()>,
}

impl Patience {
    /// How often a wait checks that there is still a client.
    const POLL: Duration = Duration::from_millis(50);

    /// The request has to hold on to the second result.
    pub fn until(deadline: Instant) -> (Self, Arc<()>) {
        let held = Arc::new(());
        let waiter = Arc::downgrade(&held);
        (Self { deadline, waiter }, held)
    }

    pub fn none() -> Self {
        Self::until(Instant::now()).0
    }

    fn lasts(&self) -> bool {
        self.waiter.strong_count() > 0 && Instant::now() < self.deadline
    }
}

pub struct LoadedModel {
    pub entry: CatalogEntry,
    engine: Engine,
    /// The context length that was requested at load. The model may have got less, in which case
    /// reloading it for the same request would not help.
    requested_context: Option<usize>,
    state: Mutex<LeaseState>,
    became_idle: Condvar,
}

struct LeaseState {
    leases: usize,
    last: Instant,
    keep_alive: KeepAlive,
    is_retired: bool,
}

/// While one exists, its model is not unloaded.
pub struct Lease {
    model: Arc<LoadedModel>,
    released: Arc<Notify>,
}

impl LoadedModel {
    /// It starts out leased, so that it cannot expire before its first request.
    pub(super) fn new(
        entry: CatalogEntry,
        engine: Engine,
        requested_context: Option<usize>,
        keep_alive: KeepAlive,
        released: &Arc<Notify>,
    ) -> (Arc<Self>, Lease) {
        let state = Mutex::new(LeaseState {
            leases: 1,
            last: Instant::now(),
            keep_alive,
            is_retired: false,
        });
        let model = Arc::new(Self {
            entry,
            engine,
            requested_context,
            state,
            became_idle: Condvar::new(),
        });
        let released = released.clone();
        (model.clone(), Lease { model, released })
    }

    pub fn name(&self) -> &str {
        &self.entry.name
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    fn state(&self) -> MutexGuard<'_, LeaseState> {
        crate::lock(&self.state)
    }

    pub(super) fn lease(self: &Arc<Self>, released: &Arc<Notify>) -> Option<Lease> {
        let mut state = Some(self.state()).filter(|state| !state.is_retired)?;
        state.leases += 1;
        let (model, released) = (self.clone(), released.clone());
        Some(Lease { model, released })
    }

    pub(super) fn has_context(&self, wanted: Option<usize>) -> bool {
        let info = self.engine.info();
        let wanted = wanted.map(|tokens| tokens.min(info.trained_context));
        wanted <= self.requested_context.max(Some(info.context))
    }

    pub(super) fn keep_alive(&self, time: KeepAlive) {
        self.state().keep_alive = time;
    }

    pub(super) fn is_idle(&self) -> bool {
        self.state().leases == 0
    }

    pub(super) fn last_used(&self) -> Instant {
        self.state().last
    }

    /// When the model will be unloaded, if no further request comes.
    pub fn expires(&self) -> Option<Instant> {
        let state = self.state();
        let since = if state.leases > 0 {
            Instant::now()
        } else {
            state.last
        };
        match state.keep_alive {
            KeepAlive::For(time) => Some(since + time),
            KeepAlive::Forever => None,
        }
    }

    /// Stops giving out leases, and blocks until the existing ones have ended. If `patience` ends
    /// first, the model goes back into service and this returns false.
    pub(super) fn retire(&self, patience: &Patience) -> bool {
        let mut state = self.state();
        state.is_retired = true;
        while state.leases > 0 && patience.lasts() {
            let waited = self.became_idle.wait_timeout(state, Patience::POLL);
            (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        }
        state.is_retired = state.leases == 0;
        state.is_retired
    }
}

impl Deref for Lease {
    type Target = LoadedModel;

    fn deref(&self) -> &LoadedModel {
        &self.model
    }
}

impl Clone for Lease {
    fn clone(&self) -> Self {
        self.state().leases += 1;
        let (model, released) = (self.model.clone(), self.released.clone());
        Self { model, released }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut state = self.state();
        (state.leases, state.last) = (state.leases - 1, Instant::now());
        if state.leases == 0 {
            self.became_idle.notify_all();
            self.released.notify_one();
        }
    }
}
