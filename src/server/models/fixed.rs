//! A registry of one engine that its owner has already loaded.

use std::sync::Arc;
use std::time::Duration;

use kiln_base::progress::Progress;
use kiln_base::{Error, Result};
use kiln_engine::Engine;
use kiln_formats::gguf::Metadata;
use kiln_store::{LocatedModel, ModelSettings};
use tokio::sync::Semaphore;

use super::{CatalogEntry, ModelLoader, ModelRegistry, PendingModel, RegistryOptions, ServedModel};
use crate::SettingNames;

struct FixedLoader {
    name: String,
    engine: Engine,
}

impl ModelRegistry {
    /// The result is ready, and does not have to [run](Self::run).
    pub fn of_engine(
        name: String,
        engine: Engine,
        setting_names: &'static SettingNames,
    ) -> Result<Arc<Self>> {
        let options = RegistryOptions {
            max_loaded: 1,
            keep_alive: None,
            lists_store: false,
            max_waiting: Semaphore::MAX_PERMITS,
            swap_timeout: Duration::ZERO,
        };
        let loader = Arc::new(FixedLoader { name, engine });
        let registry = Self::new(options, loader, setting_names);
        registry.initialize().map(|()| registry)
    }
}

fn has_no_files<T>() -> Result<T> {
    Err(Error::Input(
        "this model's files are not known; use `kiln serve`".into(),
    ))
}

impl ModelLoader for FixedLoader {
    fn given(&self) -> Result<Vec<CatalogEntry>> {
        Ok(vec![CatalogEntry {
            name: self.name.clone(),
            source: Default::default(),
            path: Default::default(),
            id: None,
        }])
    }

    fn listed(&self) -> Vec<CatalogEntry> {
        Vec::new()
    }

    fn describe(&self, _: &CatalogEntry, _: &Metadata) -> Result<ServedModel> {
        has_no_files()
    }

    fn fixes_context(&self, _: &CatalogEntry) -> bool {
        true
    }

    fn free_gpu_memory(&self) -> usize {
        0
    }

    fn open(&self, _: &CatalogEntry, _: Option<usize>) -> Result<PendingModel<'_>> {
        Ok(PendingModel {
            memory: 0,
            start: Box::new(|| Ok(self.engine.clone())),
        })
    }

    fn locate_for_copy(&self, _: &CatalogEntry, _: &dyn Progress) -> Result<LocatedModel> {
        has_no_files()
    }

    fn check(&self, _: &ModelSettings) -> Result<()> {
        has_no_files()
    }
}
