//! Says what could be downloaded, without downloading it.

use kiln_base::Result;
use serde::Deserialize;

#[derive(Deserialize)]
pub struct SearchHit {
    /// The repository's name, `owner/repo`.
    pub id: String,
    pub downloads: Option<u64>,
}

pub struct RemoteModel {
    /// The name by which [`pull`](crate::pull()) gets it.
    pub name: String,
    /// The size of all its parts and of the companions that come with it.
    pub bytes: u64,
}

/// Finds the hub's repositories of GGUFs whose names hold `query`, the most downloaded first.
#[cfg(feature = "hub")]
pub fn search(query: &str) -> Result<Vec<SearchHit>> {
    crate::hub::Hub::from_env()?.search(query)
}

/// Lists a repository's GGUFs, the smallest first, or else the one model that a name in the
/// configured registry means.
#[cfg(feature = "hub")]
pub fn remote_models(name: &str) -> Result<Vec<RemoteModel>> {
    use kiln_base::progress::Silent;
    use kiln_base::{Error, quoted};

    use crate::tags::{self, GgufIndex};
    use crate::{Companions, HubName, OllamaName, hub::Hub, registry::Registry};

    if let Some(name) = OllamaName::parse(name) {
        let manifest = Registry::from_env(&name, false)?.manifest(&Silent)?;
        let sizes = manifest.blobs.iter().map(|blob| blob.size);
        return Ok(vec![RemoteModel {
            name: name.to_string(),
            bytes: sizes.fold(0, u64::saturating_add),
        }]);
    }
    let HubName { repo, .. } = HubName::parse(name).ok_or_else(|| {
        Error::Input(format!(
            "{} is not a model's name; give owner/repo, or a name of Ollama's",
            quoted(name)
        ))
    })?;
    let hub = Hub::from_env()?;
    let repository = hub.repository(&repo, &Silent)?;
    let paths = repository.paths();
    let ggufs = GgufIndex::among(&paths);
    let short_tags = ggufs.tags();
    let mut models = Vec::new();
    for path in ggufs.paths().take(MAX_MODELS) {
        let exact = tags::of_path(path).unwrap_or_default().to_ascii_uppercase();
        let Some(parts) = ggufs.find(&exact) else {
            continue;
        };
        // Several files may share a short tag, which then selects only one of them.
        let selects =
            |tag: &&&str| exact.contains(**tag) && ggufs.find(tag).as_ref() == Some(&parts);
        let tag = short_tags.iter().find(selects).map_or(&*exact, |tag| *tag);
        let companions = Companions::ALL.in_repository(&paths, path);
        let companions = companions.into_iter().map(|(_, path)| path);
        let mut files = parts.iter().map(String::as_str).chain(companions);
        let add =
            |sum: u64, file| Some(sum.saturating_add(repository.file(file, &Silent).ok()?.size));
        // A model that lacks a part cannot be downloaded.
        if let Some(bytes) = files.try_fold(0, add) {
            let name = format!("{repo}:{tag}");
            models.push(RemoteModel { name, bytes });
        }
    }
    models.sort_by_key(|model| model.bytes);
    Ok(models)
}

/// Finding each model's tag searches the whole listing, so their number needs a bound.
#[cfg(feature = "hub")]
const MAX_MODELS: usize = 256;

#[cfg(not(feature = "hub"))]
pub fn search(query: &str) -> Result<Vec<SearchHit>> {
    Err(crate::cannot_download(query))
}

#[cfg(not(feature = "hub"))]
pub fn remote_models(name: &str) -> Result<Vec<RemoteModel>> {
    Err(crate::cannot_download(name))
}
