//! `entry.json`, which says what a stored model is. These types are its format: a field may be
//! added, with a default, but never changed.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use kiln_base::{Error, Result, files};
use serde::{Deserialize, Serialize};

use crate::named::{Digest, ModelSettings};
use crate::{LocatedModel, ModelRecord};

const FILE: &str = "entry.json";

#[derive(Serialize, Deserialize)]
pub struct StoreEntry {
    pub origin: ModelOrigin,
    /// The version of Kiln that converted the model; absent if it came as a GGUF.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub converted_by: Option<String>,
    /// The size of each of the model's own GGUF files. The first by name is the one to open.
    pub files: FileSizes,
    /// The files that go with the model, in the order of their names.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub adapters: FileSizes,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub projectors: FileSizes,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub drafts: FileSizes,
    /// The digest of each file for which one is known, as `sha256:HEX`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub digests: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub settings: Option<ModelSettings>,
}

pub type FileSizes = BTreeMap<String, u64>;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum ModelOrigin {
    Hub {
        repo: String,
        revision: String,
        /// Whether the repository's name without a tag means this model.
        default: bool,
    },
    Folder {
        path: String,
        /// The files that were converted.
        inputs: BTreeMap<String, FileStamp>,
    },
    /// It was pulled from a registry. The id is its manifest's SHA-256.
    Registry { name: String, id: String },
    /// The user has created or copied it.
    Created { name: String, id: String },
}

/// The size and the time of a file, which show whether it has changed.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct FileStamp {
    pub size: u64,
    /// The time of the last change, in nanoseconds since the Unix epoch.
    pub modified_ns: u64,
}

impl FileStamp {
    pub fn of(path: &Path) -> Result<Self> {
        let file = path.metadata().map_err(Error::io("open", path))?;
        let modified = file.modified().map_err(Error::io("open", path))?;
        let age = modified.duration_since(UNIX_EPOCH);
        Ok(Self {
            size: file.len(),
            modified_ns: age.map_or(0, |age| age.as_nanos() as u64),
        })
    }
}

impl StoreEntry {
    pub fn new(origin: ModelOrigin, files: FileSizes) -> Self {
        Self {
            origin,
            converted_by: None,
            files,
            adapters: FileSizes::new(),
            projectors: FileSizes::new(),
            drafts: FileSizes::new(),
            digests: BTreeMap::new(),
            settings: None,
        }
    }

    pub fn all_files(&self) -> impl Iterator<Item = (&String, &u64)> {
        [&self.files, &self.adapters, &self.projectors, &self.drafts]
            .into_iter()
            .flatten()
    }

    /// Reads the named model in `folder`.
    pub fn locate(folder: &Path) -> Option<LocatedModel> {
        let (entry, path) = Self::read(folder)?;
        let (ModelOrigin::Registry { name, id } | ModelOrigin::Created { name, id }) = entry.origin
        else {
            return None;
        };
        let paths = |files: FileSizes| files.keys().map(|name| folder.join(name)).collect();
        Some(LocatedModel {
            path,
            adapters: paths(entry.adapters),
            projectors: paths(entry.projectors),
            drafts: paths(entry.drafts),
            digests: (entry.digests.iter())
                .filter_map(|(name, it)| Some((folder.join(name), Digest::parse(it).ok()?)))
                .collect(),
            record: Some(ModelRecord {
                name,
                id,
                modified: folder.join(FILE).metadata().ok()?.modified().ok()?,
                settings: entry.settings.unwrap_or_default(),
            }),
        })
    }

    /// Returns the entry in `folder` and the file to open, or `None` if anything is missing or
    /// damaged.
    pub fn read(folder: &Path) -> Option<(Self, PathBuf)> {
        let entry: Self = serde_json::from_slice(&files::map(&folder.join(FILE)).ok()?).ok()?;
        let whole = entry.all_files().all(|(name, &size)| {
            files::is_plain_name(name)
                && folder.join(name).metadata().is_ok_and(|m| m.len() == size)
        });
        let model = folder.join(entry.files.keys().next()?);
        whole.then_some((entry, model))
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        let path = folder.join(FILE);
        files::replace(&path, |out| {
            let written = serde_json::to_writer_pretty(out, self);
            written.map_err(|error| Error::io("write", &path)(error.into()))
        })
    }
}
