//! Which models the server has, and which of them are in memory.
//!
//! A name in a request is only ever compared with the names of a [`Catalog`]. It is never opened.

mod card;
mod catalog;
mod resident;

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use kiln_base::system::free_memory;
use kiln_base::{Error, Result};
use kiln_engine::{Engine, Refusal};
use tokio::sync::{Notify, Semaphore};
use tokio::time::timeout;

use super::http::{Answer, ApiError, Body};
use super::{SettingNames, blocking};
use catalog::Catalog;

pub use card::Card;
pub use catalog::Entry;
pub use resident::{KeepAlive, Lease, Resident};

/// How models come to be, which is the command line's business.
pub trait Loader: Send + Sync + 'static {
    /// The models that the server was started with, downloaded if need be. None means the store's.
    fn given(&self) -> Result<Vec<Entry>>;

    /// Everything but the weights, with a context of at least `context` if the flags allow.
    fn open(&self, entry: &Entry, context: Option<usize>) -> Result<Opened<'_>>;
}

pub struct Opened<'a> {
    /// The bytes that it will take.
    pub memory: usize,
    pub start: Box<dyn FnOnce() -> Result<Engine> + 'a>,
}

pub struct ModelOptions {
    pub most_loaded: usize,
    /// By default five minutes, or for ever if there is only one model.
    pub keep_alive: Option<KeepAlive>,
    /// `-c` was given, so no request can raise it.
    pub is_context_fixed: bool,
    /// The most requests that wait for a model to load.
    pub most_waiting: usize,
    /// How long one of them waits for a busy model to make room.
    pub swap_timeout: Duration,
}

/// What a request needs of its model.
#[derive(Default)]
pub struct Want {
    pub name: Option<String>,
    pub context: Option<usize>,
    pub keep_alive: Option<KeepAlive>,
}

pub struct Registry {
    loader: Box<dyn Loader>,
    options: ModelOptions,
    setting_names: &'static SettingNames,
    /// Set once the server is ready.
    catalog: OnceLock<Catalog>,
    residents: Mutex<Vec<Arc<Resident>>>,
    /// Held to load or unload, so that two models never count on the same memory.
    turn: Arc<tokio::sync::Mutex<()>>,
    /// For the requests that have the turn or wait for it.
    seats: Semaphore,
    /// The host's free memory before any model was loaded. Caches fill on demand, so what is free
    /// later says too little about what has been promised.
    memory: usize,
    released: Arc<Notify>,
}

#[derive(PartialEq)]
enum Unload {
    Done,
    NoCandidate,
    StillBusy,
}

const DEFAULT_KEEP_ALIVE: Duration = Duration::from_secs(5 * 60);

impl Registry {
    pub fn new(
        options: ModelOptions,
        loader: Box<dyn Loader>,
        setting_names: &'static SettingNames,
    ) -> Arc<Self> {
        Arc::new(Self {
            loader,
            seats: Semaphore::new(options.most_waiting),
            options,
            setting_names,
            catalog: OnceLock::new(),
            residents: Mutex::default(),
            turn: Arc::default(),
            memory: free_memory().unwrap_or(usize::MAX),
            released: Arc::default(),
        })
    }

    /// Gets ready, and from then on unloads idle models. It returns only if the first fails.
    pub async fn keep(self: Arc<Self>) -> Error {
        let this = self.clone();
        match blocking(move || this.get_ready()).await {
            Ok(Ok(())) => tracing::info!("ready"),
            Ok(Err(error)) => return error,
            Err(_) => return Error::Device("loading met a bug in Kiln; please report it".into()),
        }
        loop {
            let soonest = self.each_loaded(|it| it.expires().filter(|_| it.is_idle()));
            let wait = soonest
                .into_iter()
                .flatten()
                .min()
                .map(|time| time - Instant::now());
            let _ = timeout(wait.unwrap_or(Duration::MAX), self.released.notified()).await;
            self.sweep().await;
        }
    }

    /// Unloads the models whose time is up.
    pub async fn sweep(self: &Arc<Self>) {
        let is_expired =
            |it: &Resident| it.is_idle() && it.expires().is_some_and(|at| at <= Instant::now());
        if self.each_loaded(is_expired).contains(&true) {
            let (this, turn) = (self.clone(), self.turn.clone().lock_owned().await);
            let unload = move || {
                let _turn = turn;
                while this.unload_first(Instant::now(), is_expired) == Unload::Done {}
            };
            let _ = blocking(unload).await;
        }
    }

    fn get_ready(&self) -> Result<()> {
        let catalog = Catalog::new(self.loader.given()?, self.setting_names)?;
        if let Some(entry) = catalog.only() {
            let keep_alive = self.options.keep_alive.unwrap_or(KeepAlive::Forever);
            self.load(entry.clone(), None, keep_alive, Instant::now())?;
        }
        self.catalog.get_or_init(|| catalog);
        Ok(())
    }

    pub fn catalog(&self) -> Answer<&Catalog> {
        let loading = || ApiError::unavailable("the model is loading; try again shortly");
        self.catalog.get().ok_or_else(loading)
    }

    pub fn health(&self) -> Answer<()> {
        self.catalog()?;
        let failures = self.each_loaded(|resident| resident.engine().failure());
        failures
            .into_iter()
            .flatten()
            .next()
            .map_or(Ok(()), |error| {
                Err(ApiError::from_error(StatusCode::SERVICE_UNAVAILABLE, error))
            })
    }

    pub fn each_loaded<T>(&self, read: impl Fn(&Resident) -> T) -> Vec<T> {
        self.residents()
            .iter()
            .map(|resident| read(resident))
            .collect()
    }

    /// Reads the engine called `name`, if it is loaded, without counting as a use of it.
    pub fn peek<T>(&self, name: &str, read: impl FnOnce(Option<&Engine>) -> T) -> T {
        read(
            self.residents()
                .iter()
                .find(|it| it.name() == name)
                .map(|it| it.engine()),
        )
    }

    /// Runs `work` on the catalog, which reads files.
    pub async fn browse<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Catalog) -> Answer<T> + Send + 'static,
    ) -> Answer<T> {
        let this = self.clone();
        blocking(move || work(this.catalog()?)).await?
    }

    pub async fn find(self: &Arc<Self>, name: Option<String>) -> Answer<Entry> {
        if let Some(entry) = self.catalog()?.only() {
            return Ok(entry.clone());
        }
        let is_named = |it: &&Arc<Resident>| Some(it.name()) == name.as_deref();
        let loaded = self
            .residents()
            .iter()
            .find(is_named)
            .map(|it| it.entry.clone());
        match loaded {
            Some(entry) => Ok(entry),
            None => {
                self.browse(move |catalog| catalog.find(name.as_deref()))
                    .await
            }
        }
    }

    pub async fn card(self: &Arc<Self>, name: Option<String>) -> Answer<(Entry, Arc<Card>)> {
        let entry = self.find(name).await?;
        self.browse(|catalog| Ok(catalog.card(&entry).map(|card| (entry, card))?))
            .await
    }

    /// The model that a body's `model` names.
    pub async fn lease_for(self: &Arc<Self>, body: &Body) -> Answer<Lease> {
        let name = body.get("model")?;
        self.lease(Want {
            name,
            ..Want::default()
        })
        .await
    }

    /// Loads the model if need be.
    pub async fn lease(self: &Arc<Self>, mut want: Want) -> Answer<Lease> {
        let entry = self.find(want.name.take()).await?;
        want.context = want.context.filter(|_| !self.options.is_context_fixed);
        if let Some(lease) = self.lease_loaded(&entry, &want) {
            return Ok(lease);
        }
        let _seat = self.seats.try_acquire().map_err(|_| Refusal::QueueFull)?;
        // Counted from now, so that the waits of those in line do not add up.
        let deadline = Instant::now() + self.options.swap_timeout;
        // The turn goes with the work, which carries on if this client leaves.
        let (this, turn) = (self.clone(), self.turn.clone().lock_owned().await);
        let load = move || {
            let _turn = turn;
            if let Some(lease) = this.lease_loaded(&entry, &want) {
                return Ok(lease);
            }
            let usual = match this.catalog()?.only() {
                Some(_) => KeepAlive::Forever,
                None => KeepAlive::For(DEFAULT_KEEP_ALIVE),
            };
            let keep_alive = want.keep_alive.or(this.options.keep_alive).unwrap_or(usual);
            let name = entry.name.clone();
            let failed = |error| {
                ApiError::from_error(StatusCode::INTERNAL_SERVER_ERROR, error)
                    .context(format_args!("cannot load {name}"))
            };
            let busy = || {
                ApiError::unavailable(format!(
                    "a busy model has the room that {name} needs; try again shortly"
                ))
            };
            let lease = this.load(entry, want.context, keep_alive, deadline);
            lease.map_err(failed)?.ok_or_else(busy)
        };
        blocking(load).await?
    }

    /// `None` also if it has to be loaded again: it is too small, or has failed.
    pub fn lease_loaded(&self, entry: &Entry, want: &Want) -> Option<Lease> {
        let residents = self.residents();
        let resident = residents.iter().find(|it| it.name() == entry.name)?;
        let serves = resident.has_context(want.context) && resident.engine().failure().is_none();
        let lease = resident.lease(&self.released).filter(|_| serves)?;
        want.keep_alive.inspect(|&time| resident.keep_alive(time));
        Some(lease)
    }

    fn residents(&self) -> MutexGuard<'_, Vec<Arc<Resident>>> {
        self.residents
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// This and what follows block, and need the turn. `None` if a model that has to go is still
    /// busy at `deadline`.
    fn load(
        &self,
        entry: Entry,
        context: Option<usize>,
        keep_alive: KeepAlive,
        deadline: Instant,
    ) -> Result<Option<Lease>> {
        let started = Instant::now();
        let mut opened = self.loader.open(&entry, context)?;
        tracing::debug!("{} needs {} MiB", entry.name, opened.memory >> 20);
        if self.unload_first(deadline, |it| it.name() == entry.name) == Unload::StillBusy {
            return Ok(None);
        }
        while !self.has_room(opened.memory) {
            match self.unload_first(deadline, |_| true) {
                Unload::Done => {}
                Unload::NoCandidate => break,
                Unload::StillBusy => return Ok(None),
            }
        }
        let engine = loop {
            match (opened.start)() {
                // How much room a GPU has shows only in trying.
                Err(error) if error.kind() == kiln_base::ErrorKind::Device => {
                    match self.unload_first(deadline, |_| true) {
                        Unload::Done => {}
                        Unload::NoCandidate => return Err(error),
                        Unload::StillBusy => return Ok(None),
                    }
                }
                outcome => break outcome?,
            }
            opened = self.loader.open(&entry, context)?;
        };
        let (info, time) = (engine.info(), started.elapsed());
        tracing::info!(
            "loaded {} in {time:.1?}: {}, context {}",
            entry.name,
            info.device,
            info.context
        );
        if info.context > info.trained_context {
            tracing::warn!(
                "warning: it was trained for {} tokens, and may get worse past them",
                info.trained_context
            );
        }
        let (resident, lease) = Resident::new(entry, engine, context, keep_alive, &self.released);
        self.residents().push(resident);
        Ok(Some(lease))
    }

    fn has_room(&self, bytes: usize) -> bool {
        let taken = self.each_loaded(|resident| resident.engine().info().memory);
        let is_few = taken.len() < self.options.most_loaded;
        is_few && taken.into_iter().fold(bytes, usize::saturating_add) <= self.memory
    }

    /// Of those that `may_go`, an idle one before a busy one, and then the least recently used.
    /// A busy one takes no new requests, and goes if its running ones are done by `deadline`.
    fn unload_first(&self, deadline: Instant, may_go: impl Fn(&Resident) -> bool) -> Unload {
        let first = |all: &[Arc<Resident>]| {
            let candidates = all.iter().filter(|it| may_go(it));
            candidates
                .min_by_key(|it| (!it.is_idle(), it.last_used()))
                .cloned()
        };
        let Some(resident) = first(&self.residents()) else {
            return Unload::NoCandidate;
        };
        if !resident.retire(deadline) {
            return Unload::StillBusy;
        }
        self.residents()
            .retain(|other| !Arc::ptr_eq(other, &resident));
        tracing::info!("unloaded {}", resident.name());
        Unload::Done
    }
}
