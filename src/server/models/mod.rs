//! Which models the server has, and which of them are in memory.
//!
//! A name in a request is only ever compared with the names of a [`Catalog`]. It is never opened.

mod card;
mod catalog;
mod fixed;
mod loaded;
mod loader;

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use kiln_base::system::free_memory;
use kiln_base::{Cause, Error, Result};
use kiln_engine::{Engine, Refusal, Stats};
use tokio::sync::{Notify, Semaphore};
use tokio::time::timeout;

use super::http::{ApiError, ApiResult, JsonBody};
use super::{SettingNames, blocking, lock};
use catalog::Catalog;
use loaded::Patience;

pub use card::ModelCard;
pub use catalog::CatalogEntry;
pub use loaded::{KeepAlive, Lease, LoadedModel};
pub use loader::{ModelLoader, PendingModel, ServedModel};

pub struct RegistryOptions {
    pub max_loaded: usize,
    /// How long an idle model stays loaded: by default five minutes, or for ever if it is the only
    /// one.
    pub keep_alive: Option<KeepAlive>,
    /// Whether the store's models are served beside any that the server was started with.
    pub lists_store: bool,
    /// The most requests that wait for a model to load.
    pub max_waiting: usize,
    /// How long a request waits for a busy model to be unloaded to make room.
    pub swap_timeout: Duration,
}

/// What a request needs of its model.
#[derive(Default)]
pub struct LeaseRequest {
    pub name: Option<String>,
    pub context: Option<usize>,
    pub keep_alive: Option<KeepAlive>,
}

pub struct ModelRegistry {
    pub loader: Arc<dyn ModelLoader>,
    options: RegistryOptions,
    setting_names: &'static SettingNames,
    /// Set once the server is ready.
    catalog: OnceLock<Catalog>,
    loaded: Mutex<Vec<Arc<LoadedModel>>>,
    /// The totals of the models that have been unloaded. It is locked after `loaded`.
    past_stats: Mutex<Stats>,
    /// Held to load or unload, so that two models never count on the same memory.
    load_lock: Arc<tokio::sync::Mutex<()>>,
    /// Limits the requests that hold `load_lock` or wait for it.
    waiting: Semaphore,
    /// The host's free memory before any model was loaded. Caches fill on demand, so what is free
    /// later says too little about what has been promised.
    memory: usize,
    released: Arc<Notify>,
}

#[derive(PartialEq)]
enum Eviction {
    Done,
    NoCandidate,
    StillBusy,
}

const DEFAULT_KEEP_ALIVE: Duration = Duration::from_secs(5 * 60);

impl ModelRegistry {
    pub fn new(
        options: RegistryOptions,
        loader: Arc<dyn ModelLoader>,
        setting_names: &'static SettingNames,
    ) -> Arc<Self> {
        Arc::new(Self {
            loader,
            waiting: Semaphore::new(options.max_waiting),
            options,
            setting_names,
            catalog: OnceLock::new(),
            loaded: Mutex::default(),
            past_stats: Mutex::default(),
            load_lock: Arc::default(),
            memory: free_memory().unwrap_or(usize::MAX),
            released: Arc::default(),
        })
    }

    /// Initialises the registry, and from then on unloads idle models. It returns only if the
    /// initialisation fails.
    pub async fn run(self: Arc<Self>) -> Error {
        let this = self.clone();
        match blocking(move || this.initialize()).await {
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
            self.unload_expired().await;
        }
    }

    /// Unloads the models whose time is up.
    pub async fn unload_expired(self: &Arc<Self>) {
        let is_expired =
            |it: &LoadedModel| it.is_idle() && it.expires().is_some_and(|at| at <= Instant::now());
        if self.each_loaded(is_expired).contains(&true) {
            let (this, guard) = (self.clone(), self.load_lock.clone().lock_owned().await);
            let unload = move || {
                let _guard = guard;
                while this.evict(&Patience::none(), is_expired) == Eviction::Done {}
            };
            let _ = blocking(unload).await;
        }
    }

    /// Unloads a model now, or else when its running requests have ended.
    pub async fn unload(self: &Arc<Self>, name: &str) {
        self.each_loaded(|it| {
            (it.name() == name).then(|| it.keep_alive(KeepAlive::For(Duration::ZERO)))
        });
        self.unload_expired().await;
    }

    fn initialize(&self) -> Result<()> {
        let catalog = Catalog::new(
            self.loader.clone(),
            self.options.lists_store,
            self.setting_names,
        )?;
        if let Some(entry) = catalog.fallback() {
            let keep_alive = self.options.keep_alive.unwrap_or(KeepAlive::Forever);
            self.load(entry.clone(), None, keep_alive, &Patience::none())?;
        }
        self.catalog.get_or_init(|| catalog);
        Ok(())
    }

    pub fn catalog(&self) -> ApiResult<&Catalog> {
        let loading = || ApiError::unavailable("the model is loading; try again shortly");
        self.catalog.get().ok_or_else(loading)
    }

    pub fn health(&self) -> ApiResult<()> {
        self.catalog()?;
        let failures = self.each_loaded(|model| model.engine().failure());
        failures
            .into_iter()
            .flatten()
            // That is no fault of the server's, and the model's next request loads it again.
            .find(|error| !matches!(error.cause(), Some(Cause::FileChanged { .. })))
            .map_or(Ok(()), |error| {
                Err(ApiError::from_error(StatusCode::SERVICE_UNAVAILABLE, error))
            })
    }

    pub fn each_loaded<T>(&self, read: impl Fn(&LoadedModel) -> T) -> Vec<T> {
        self.loaded().iter().map(|model| read(model)).collect()
    }

    /// The sum of the statistics of every model that has ever been loaded.
    pub fn total_stats(&self) -> Stats {
        let loaded = self.loaded();
        let mut total = lock(&self.past_stats).clone();
        loaded
            .iter()
            .for_each(|model| total.absorb(&model.engine().stats()));
        total
    }

    /// Reads the engine called `name`, if it is loaded, without counting as a use of it.
    pub fn with_engine<T>(&self, name: &str, read: impl FnOnce(Option<&Engine>) -> T) -> T {
        read(
            self.loaded()
                .iter()
                .find(|it| it.name() == name)
                .map(|it| it.engine()),
        )
    }

    /// Runs `work` on a blocking thread, because the catalog reads files.
    pub async fn with_catalog<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Catalog) -> ApiResult<T> + Send + 'static,
    ) -> ApiResult<T> {
        let this = self.clone();
        blocking(move || work(this.catalog()?)).await?
    }

    pub async fn find(self: &Arc<Self>, name: Option<String>) -> ApiResult<CatalogEntry> {
        if let Some(entry) = self.catalog()?.only() {
            return Ok(entry.clone());
        }
        // A model with an id can be replaced under its name, so that is looked up each time.
        let is_named =
            |it: &&Arc<LoadedModel>| Some(it.name()) == name.as_deref() && it.entry.id.is_none();
        let loaded = self
            .loaded()
            .iter()
            .find(is_named)
            .map(|it| it.entry.clone());
        match loaded {
            Some(entry) => Ok(entry),
            None => {
                self.with_catalog(move |catalog| catalog.find(name.as_deref()))
                    .await
            }
        }
    }

    pub async fn card(
        self: &Arc<Self>,
        name: Option<String>,
    ) -> ApiResult<(CatalogEntry, Arc<ModelCard>)> {
        let entry = self.find(name).await?;
        self.with_catalog(|catalog| Ok(catalog.card(&entry).map(|card| (entry, card))?))
            .await
    }

    /// Leases the model that a body's `model` field names.
    pub async fn lease_for(self: &Arc<Self>, body: &JsonBody) -> ApiResult<Lease> {
        let name = body.get("model")?;
        self.lease(LeaseRequest {
            name,
            ..LeaseRequest::default()
        })
        .await
    }

    /// Leases a model, loading it first if need be.
    pub async fn lease(self: &Arc<Self>, mut request: LeaseRequest) -> ApiResult<Lease> {
        let entry = self.find(request.name.take()).await?;
        request.context = request
            .context
            .filter(|_| !self.loader.fixes_context(&entry));
        if let Some(lease) = self.lease_loaded(&entry, &request) {
            return Ok(lease);
        }
        let _permit = self.waiting.try_acquire().map_err(|_| Refusal::QueueFull)?;
        // The deadline starts before the queue, so that the waits of queued requests do not add up.
        let (patience, _waiter) = Patience::until(Instant::now() + self.options.swap_timeout);
        // The lock moves into the task, which carries on even if this client disconnects.
        let (this, guard) = (self.clone(), self.load_lock.clone().lock_owned().await);
        let load = move || {
            let _guard = guard;
            if let Some(lease) = this.lease_loaded(&entry, &request) {
                return Ok(lease);
            }
            let default = match this
                .catalog()?
                .fallback()
                .filter(|it| it.name == entry.name)
            {
                Some(_) => KeepAlive::Forever,
                None => KeepAlive::For(DEFAULT_KEEP_ALIVE),
            };
            let keep_alive = request
                .keep_alive
                .or(this.options.keep_alive)
                .unwrap_or(default);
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
            let lease = this.load(entry, request.context, keep_alive, &patience);
            lease.map_err(failed)?.ok_or_else(busy)
        };
        blocking(load).await?
    }

    /// Returns `None` if the model is not loaded, or has to be loaded again because its context is
    /// too short, its engine has failed, or its name now means another.
    pub fn lease_loaded(&self, entry: &CatalogEntry, request: &LeaseRequest) -> Option<Lease> {
        let loaded = self.loaded();
        let model = loaded.iter().find(|it| it.name() == entry.name)?;
        let serves = model.entry == *entry
            && model.has_context(request.context)
            && model.engine().failure().is_none();
        let lease = model.lease(&self.released).filter(|_| serves)?;
        request.keep_alive.inspect(|&time| model.keep_alive(time));
        Some(lease)
    }

    fn loaded(&self) -> MutexGuard<'_, Vec<Arc<LoadedModel>>> {
        lock(&self.loaded)
    }

    /// Blocks, and the caller must hold `load_lock`. Returns `None` if a model that has to be
    /// unloaded is still busy when `patience` ends.
    fn load(
        &self,
        entry: CatalogEntry,
        context: Option<usize>,
        keep_alive: KeepAlive,
        patience: &Patience,
    ) -> Result<Option<Lease>> {
        let started = Instant::now();
        let mut opened = self.loader.open(&entry, context)?;
        tracing::debug!("{} needs {} MiB", entry.name, opened.memory >> 20);
        if self.evict(patience, |it| it.name() == entry.name) == Eviction::StillBusy {
            return Ok(None);
        }
        while !self.has_room(opened.memory) {
            match self.evict(patience, |_| true) {
                Eviction::Done => {}
                Eviction::NoCandidate => break,
                Eviction::StillBusy => return Ok(None),
            }
        }
        let engine = loop {
            match (opened.start)() {
                // A GPU's free memory shows only in trying to load, so evict a model and retry.
                Err(error) if error.kind() == kiln_base::ErrorKind::Device => {
                    match self.evict(patience, |_| true) {
                        Eviction::Done => {}
                        Eviction::NoCandidate => return Err(error),
                        Eviction::StillBusy => return Ok(None),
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
        let (model, lease) = LoadedModel::new(entry, engine, context, keep_alive, &self.released);
        self.loaded().push(model);
        Ok(Some(lease))
    }

    fn has_room(&self, bytes: usize) -> bool {
        let taken = self.each_loaded(|model| model.engine().info().memory);
        let is_few = taken.len() < self.options.max_loaded;
        is_few && taken.into_iter().fold(bytes, usize::saturating_add) <= self.memory
    }

    /// Unloads one of the models that `is_candidate` accepts: an idle one before a busy one, and
    /// then the least recently used. A busy one takes no new requests, and is unloaded if its
    /// running ones are done before `patience` ends. Blocks, and the caller must hold `load_lock`.
    fn evict(&self, patience: &Patience, is_candidate: impl Fn(&LoadedModel) -> bool) -> Eviction {
        let first = |all: &[Arc<LoadedModel>]| {
            let candidates = all.iter().filter(|it| is_candidate(it));
            candidates
                .min_by_key(|it| (!it.is_idle(), it.last_used()))
                .cloned()
        };
        let Some(model) = first(&self.loaded()) else {
            return Eviction::NoCandidate;
        };
        if !model.retire(patience) {
            return Eviction::StillBusy;
        }
        // A shutdown waits only for the models that are listed.
        model.engine().flush_disk_cache();
        let (mut loaded, stats) = (self.loaded(), model.engine().stats());
        loaded.retain(|other| !Arc::ptr_eq(other, &model));
        lock(&self.past_stats).absorb(&Stats {
            waiting: 0,
            running: 0,
            ..stats
        });
        drop(loaded);
        tracing::info!("unloaded {}", model.name());
        Eviction::Done
    }
}
