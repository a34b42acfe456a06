//! Every model that can be named without a download.

use std::path::PathBuf;

use kiln_base::Result;
use serde::Serialize;

use super::entry::{Entry, Origin};
use super::folders;
use super::hub_cache::HubCache;
use super::layout::{Slot, Store};
use super::ollama::Ollama;

pub struct Listed {
    /// The name that `kiln run` and `kiln rm` take.
    pub name: String,
    pub bytes: u64,
    pub place: Place,
    pub path: PathBuf,
}

impl Listed {
    /// Returns the argument for `resolve` that gives this model with its stored settings and
    /// without a download, or `None` if the model is unfinished.
    pub fn source(&self) -> Option<std::ffi::OsString> {
        match self.place {
            Place::Unfinished => None,
            Place::Ollama => Some(self.name.clone().into()),
            Place::Kiln | Place::HubCache => Some(self.path.clone().into()),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Place {
    Kiln,
    /// The model is in Kiln's store, but its download or conversion is incomplete.
    Unfinished,
    HubCache,
    Ollama,
}

impl Place {
    pub fn label(self) -> &'static str {
        match self {
            Self::Kiln => "Kiln",
            Self::Unfinished => "Kiln, unfinished",
            Self::HubCache => "Hugging Face cache",
            Self::Ollama => "Ollama",
        }
    }
}

pub fn list() -> Result<Vec<Listed>> {
    let own = own(&Store::from_env()?).into_iter();
    Ok(own.map(|(model, _)| model).chain(foreign()).collect())
}

/// Lists what Kiln's store holds, unfinished work included, since that takes space too.
pub fn own(store: &Store) -> Vec<(Listed, Slot)> {
    let slots = store.slots().into_iter();
    slots
        .filter_map(|slot| Some((describe(&slot)?, slot)))
        .collect()
}

pub fn foreign() -> Vec<Listed> {
    let mut models = HubCache::from_env().list();
    models.extend(Ollama::from_env().list());
    models
}

fn describe(slot: &Slot) -> Option<Listed> {
    let (key, tag) = slot.key.rsplit_once('/')?;
    let Some((entry, path)) = Entry::read(&slot.folder) else {
        let folders = [&slot.folder, &slot.downloads(), &slot.staging()].map(|f| folders::size(f));
        let bytes = folders.into_iter().sum();
        return (bytes > 0).then(|| Listed {
            name: format!("{}:{tag}", key.strip_prefix("hub/").unwrap_or(key)),
            bytes,
            place: Place::Unfinished,
            path: slot.work.clone(),
        });
    };
    Some(Listed {
        name: match entry.origin {
            Origin::Hub { repo, .. } => format!("{repo}:{tag}"),
            Origin::Folder { path, .. } => path,
        },
        bytes: entry.files.values().sum(),
        place: Place::Kiln,
        path,
    })
}
