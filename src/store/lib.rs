//! Turns what the user calls a model into a file: from Kiln's own store, from those of other
//! programs, which it only reads, or from the hub.
//!
//! The layout on disk is a promise to users. `docs/getting-models.md` describes it.
//!
//! This crate is a part of `kiln-llm`, which pins its exact version. It is not an API of its own.

mod convert;
mod entry;
mod export;
mod folders;
#[cfg(feature = "hub")]
mod hub;
mod hub_cache;
mod hub_env;
mod layout;
mod list;
mod listed_model;
mod local;
mod model_ref;
mod name;
mod ollama;
mod presets;
#[cfg(feature = "hub")]
mod pull;
pub mod quantize;
mod remove;
mod slot_lock;
mod tags;
#[cfg(test)]
mod tests;

use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use kiln_base::Result;
use kiln_base::progress::Progress;
use serde::de::DeserializeOwned;

use crate::quantize::Recipe;
use hub_cache::HubCache;
use layout::Store;
use model_ref::ModelRef;
use name::HubName;
use ollama::Ollama;

pub use export::export;
pub use list::list;
pub use name::plain_name;
pub use presets::Presets;
pub use remove::remove;

static IS_OFFLINE: AtomicBool = AtomicBool::new(false);

/// From now on, this process asks nothing of the hub.
pub fn stay_offline() {
    IS_OFFLINE.store(true, Ordering::Relaxed);
}

/// The file for the lines typed into `kiln chat`, if its folder can be made.
pub fn chat_history() -> Option<PathBuf> {
    let root = Store::from_env().ok()?.root;
    std::fs::create_dir_all(&root).ok()?;
    Some(root.join("chat-history"))
}

/// Where GPUs keep their compiled pipelines and their tuning.
pub fn gpu_folder() -> Option<PathBuf> {
    Some(Store::from_env().ok()?.root.join("gpus"))
}

/// The GGUF that a repository's name means without a tag.
const DEFAULT_TAG: &str = "Q4_K_M";
/// What a checkpoint is converted to without a tag.
const DEFAULT_CONVERSION: &str = "Q8_0";

/// Returns the file to open for `model`: a file itself, a safetensors folder, one of Ollama's
/// names, or `owner/repo[:TAG]`. With `from_hub`, only the hub name is accepted. A split model
/// gives its first part.
pub fn resolve(model: &OsStr, from_hub: bool, progress: &dyn Progress) -> Result<PathBuf> {
    if let Some(manifest) = in_ollama(model, from_hub) {
        return manifest.model();
    }
    match ModelRef::new(model, from_hub)? {
        ModelRef::File(path) => Ok(path.to_owned()),
        ModelRef::Folder(folder) => local::convert_folder(&Store::from_env()?, folder, progress),
        ModelRef::Hub(name) => obtain(&Store::from_env()?, &name, progress),
    }
}

/// Whether `model` is `owner/repo`, which stands for the repository's default quantisation.
pub fn is_untagged_hub_name(model: &OsStr) -> bool {
    let is_untagged =
        matches!(ModelRef::new(model, false), Ok(ModelRef::Hub(name)) if name.tag.is_none());
    is_untagged && in_ollama(model, false).is_none()
}

/// The settings that are stored with `model`, which only Ollama's models have.
pub fn presets<S: DeserializeOwned + Default>(model: &OsStr, from_hub: bool) -> Result<Presets<S>> {
    in_ollama(model, from_hub).map_or(Ok(Presets::default()), |manifest| manifest.presets())
}

fn in_ollama(model: &OsStr, from_hub: bool) -> Option<ollama::OllamaManifest> {
    let is_path = std::path::Path::new(model).exists();
    let name = model.to_str().filter(|_| !from_hub && !is_path)?;
    Ollama::from_env().find(name)
}

/// Gets the model from the cheapest source: Kiln's store, the Hugging Face cache, or a download.
fn obtain(store: &Store, name: &HubName, progress: &dyn Progress) -> Result<PathBuf> {
    let cache = HubCache::from_env();
    if let Some(model) = store.find(name).or_else(|| cache.gguf(name)) {
        return Ok(model);
    }
    let checkpoint = cache.checkpoint(&name.repo);
    if name.tag.is_none()
        && checkpoint.is_none()
        && let Some(only) = cache.only_gguf(&name.repo)
    {
        progress.notice(&format!(
            "using {}, which is already on this computer",
            only.name
        ));
        return Ok(only.path);
    }
    let recipe = Recipe::from_name(name.tag.as_deref().unwrap_or(DEFAULT_CONVERSION));
    match (checkpoint, recipe) {
        (Some(snapshot), Ok(recipe)) => {
            local::convert_snapshot(store, &snapshot, name, recipe, progress)
        }
        #[cfg(feature = "hub")]
        _ => pull::pull(store, &crate::hub::Hub::from_env()?, name, progress),
        #[cfg(not(feature = "hub"))]
        _ => Err(cannot_download(name)),
    }
}

#[cfg(not(feature = "hub"))]
fn cannot_download(name: &HubName) -> kiln_base::Error {
    kiln_base::Error::Unsupported(format!(
        "{} is not on this computer, and this build cannot download; build with the `hub` feature",
        name.repo
    ))
}
