//! A created model whose files have changed, as when its source is overwritten through the hard
//! link. A download can be fetched again, but nothing else has this model's settings, so it must
//! never count as absent.

use std::path::Path;

use kiln_base::Error;

use super::OllamaName;
use crate::LocatedModel;
use crate::entry::{ModelOrigin, StoreEntry};
use crate::layout::Store;

pub struct DamagedModel {
    /// Its settings are intact, but its files are not fit to run.
    pub model: LocatedModel,
    pub error: Error,
}

impl DamagedModel {
    /// Finds such a model in Kiln's store. The name is never tried as a path.
    pub fn find(name: &str) -> Option<Self> {
        let slot = Store::from_env()
            .ok()?
            .named_slot(&OllamaName::parse(name)?);
        Self::in_folder(&slot.folder)
    }

    pub(crate) fn in_folder(folder: &Path) -> Option<Self> {
        let entry = StoreEntry::read_unchecked(folder).ok()??;
        let ModelOrigin::Created { name, .. } = &entry.origin else {
            return None;
        };
        let fate = match entry.changed_file(folder)?.exists() {
            true => "overwritten",
            false => "deleted",
        };
        Some(Self {
            error: Error::Input(format!(
                "{name} cannot run: its weights were {fate}; run `kiln create` again, with the \
                 settings that `kiln show` still has"
            )),
            model: entry.into_named(folder)?,
        })
    }
}
