//! Where things are in the store.
//!
//! ```text
//! models/hub/OWNER/REPO/TAG/     a model from the hub: its GGUF files and entry.json
//! models/local/NAME-HASH/TAG/    a model converted from a folder
//! work/...                       the same paths, for unfinished work and its lock
//! ```

use std::env;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::entry::{Entry, Origin};
use super::name::HubName;
use crate::error::{Error, Result};

pub struct Store {
    pub root: PathBuf,
}

/// The place of one model, whether or not it is there.
pub struct Slot {
    pub folder: PathBuf,
    pub work: PathBuf,
}

impl Store {
    pub fn from_env() -> Result<Self> {
        let root = path_in("KILN_HOME").or_else(|| Some(cache_folder()?.join("kiln")));
        root.map(|root| Self { root }).ok_or_else(|| {
            Error::Input("there is no home folder to keep models in; set KILN_HOME".into())
        })
    }

    pub fn hub_slot(&self, repo: &str, tag: &str) -> Slot {
        self.slot(&hub_key(repo).join(tag))
    }

    /// `folder` must be canonical, so that all the ways to reach it share a slot.
    pub fn local_slot(&self, folder: &Path, tag: &str) -> Slot {
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        let name = name
            .replace(|c: char| !c.is_ascii_alphanumeric(), "-")
            .to_ascii_lowercase();
        let hash = Sha256::digest(folder.as_os_str().as_encoded_bytes());
        self.slot(
            &Path::new("local")
                .join(format!("{name:.48}-{hash:.12x}"))
                .join(tag),
        )
    }

    fn slot(&self, key: &Path) -> Slot {
        Slot {
            folder: self.root.join("models").join(key),
            work: self.root.join("work").join(key),
        }
    }

    /// The stored model of this name. Takes no lock, so a read-only store will do.
    pub fn find(&self, name: &HubName) -> Option<PathBuf> {
        let repo = self.slot(&hub_key(&name.repo)).folder;
        if let Some(tag) = &name.tag {
            return Entry::read(&repo.join(tag)).map(|(_, model)| model);
        }
        let folders = repo.read_dir().ok()?.flatten();
        let entries = folders.filter_map(|folder| Entry::read(&folder.path()));
        let defaults =
            entries.filter(|(entry, _)| matches!(entry.origin, Origin::Hub { default: true, .. }));
        defaults.map(|(_, model)| model).min()
    }
}

/// The hub ignores case, as do some file systems.
fn hub_key(repo: &str) -> PathBuf {
    let repo = repo.to_ascii_lowercase();
    ["hub"].into_iter().chain(repo.split('/')).collect()
}

fn cache_folder() -> Option<PathBuf> {
    if cfg!(windows) {
        path_in("LOCALAPPDATA")
    } else if cfg!(target_os = "macos") {
        Some(env::home_dir()?.join("Library/Caches"))
    } else {
        let chosen = path_in("XDG_CACHE_HOME").filter(|path| path.is_absolute());
        chosen.or_else(|| Some(env::home_dir()?.join(".cache")))
    }
}

fn path_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable)
        .filter(|path| !path.is_empty())
        .map(PathBuf::from)
}
