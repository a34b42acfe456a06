//! `entry.json`, which says what a stored model is. These types are its format: a field may be
//! added, with a default, but never changed.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use kiln_base::{Error, Result, files};
use serde::{Deserialize, Serialize};

const FILE: &str = "entry.json";

#[derive(Serialize, Deserialize)]
pub struct StoreEntry {
    pub origin: ModelOrigin,
    /// The version of Kiln that converted the model; absent if it came as a GGUF.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub converted_by: Option<String>,
    /// The size of each GGUF file. The first by name is the one to open.
    pub files: BTreeMap<String, u64>,
}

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
}

/// The size and the time of a file, which show whether it has changed.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct FileStamp {
    pub size: u64,
    /// The time of the last change, in nanoseconds since the Unix epoch.
    pub modified_ns: u64,
}

impl StoreEntry {
    /// Returns the entry in `folder` and the file to open, or `None` if anything is missing or
    /// damaged.
    pub fn read(folder: &Path) -> Option<(Self, PathBuf)> {
        let entry: Self = serde_json::from_slice(&files::map(&folder.join(FILE)).ok()?).ok()?;
        let whole = entry.files.iter().all(|(name, &size)| {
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
