//! One model in a listing, from any of the stores.

use std::path::PathBuf;

use serde::Serialize;

pub struct ListedModel {
    /// The name that `kiln run` and `kiln rm` take.
    pub name: String,
    pub bytes: u64,
    pub place: ModelLocation,
    pub path: PathBuf,
    /// The id of a model that has settings of its own.
    pub id: Option<String>,
}

impl ListedModel {
    /// Returns the argument for `locate` that gives this model with its stored settings and
    /// without a download, or `None` if the model is unfinished or damaged.
    pub fn source(&self) -> Option<std::ffi::OsString> {
        match self.place {
            ModelLocation::Unfinished | ModelLocation::Damaged => None,
            _ if self.id.is_some() => Some(self.name.clone().into()),
            _ => Some(self.path.clone().into()),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ModelLocation {
    Kiln,
    /// The model is in Kiln's store, but its download or conversion is incomplete.
    Unfinished,
    /// The model was created in Kiln's store, and its files have changed since.
    Damaged,
    HubCache,
    Ollama,
}

impl ModelLocation {
    pub fn label(self) -> &'static str {
        match self {
            Self::Kiln => "Kiln",
            Self::Unfinished => "Kiln, unfinished",
            Self::Damaged => "Kiln, damaged",
            Self::HubCache => "Hugging Face cache",
            Self::Ollama => "Ollama",
        }
    }
}
