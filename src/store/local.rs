//! Converts a checkpoint that is already on this computer into the store.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use kiln_base::progress::Progress;
use kiln_base::{Error, Result};

use super::DEFAULT_CONVERSION;
use super::entry::{FileStamp, ModelOrigin, StoreEntry};
use super::hub_cache::HubSnapshot;
use super::layout::{Store, StoreSlot};
use super::name::HubName;
use super::slot_lock::SlotLock;
use crate::convert::{self, Converter};
use crate::quantize::Recipe;

/// Converts `folder` into the store, unless it has been converted already and none of its files has
/// changed since.
pub fn convert_folder(store: &Store, folder: &Path, progress: &dyn Progress) -> Result<PathBuf> {
    let canonical = folder.canonicalize().map_err(Error::io("open", folder))?;
    let conversion = Conversion {
        folder,
        name: &canonical.file_name().unwrap_or_default().to_string_lossy(),
        recipe: Recipe::from_name(DEFAULT_CONVERSION)?,
        // The files are stamped before converting, so that a file which changes meanwhile is
        // noticed next time.
        origin: ModelOrigin::Folder {
            path: canonical.to_string_lossy().into(),
            inputs: stamps(folder)?,
        },
    };
    conversion.fill(store.local_slot(&canonical, DEFAULT_CONVERSION), progress)
}

/// Converts a checkpoint in the Hugging Face cache, and stores the result as if Kiln had downloaded
/// it.
pub fn convert_snapshot(
    store: &Store,
    snapshot: &HubSnapshot,
    name: &HubName,
    recipe: Recipe,
    progress: &dyn Progress,
) -> Result<PathBuf> {
    let tag = name.tag.as_deref().unwrap_or(DEFAULT_CONVERSION);
    let conversion = Conversion {
        folder: &snapshot.folder,
        name: &snapshot.repo,
        recipe,
        origin: ModelOrigin::Hub {
            repo: snapshot.repo.clone(),
            revision: snapshot.revision.clone(),
            default: tag == DEFAULT_CONVERSION,
        },
    };
    conversion.fill(store.hub_slot(&name.repo, tag), progress)
}

struct Conversion<'a> {
    folder: &'a Path,
    name: &'a str,
    recipe: Recipe,
    origin: ModelOrigin,
}

impl Conversion<'_> {
    fn fill(self, slot: StoreSlot, progress: &dyn Progress) -> Result<PathBuf> {
        let current =
            |(entry, model): (StoreEntry, _)| (entry.origin == self.origin).then_some(model);
        if let Some(model) = StoreEntry::read(&slot.folder).and_then(current) {
            return Ok(model);
        }
        let converter = Converter::new(self.folder)?;
        let metadata = converter.metadata(self.name)?;
        let (from, into) = (self.folder.display(), slot.folder.display());
        let notice = format!("converting {from} into {into}");
        let lock = SlotLock::acquire(slot, self.name, progress)?;
        if let Some(model) = lock.stored().and_then(current) {
            return Ok(model);
        }
        progress.notice(&notice);
        lock.convert(&converter, metadata, self.recipe, self.origin, progress)
    }
}

fn stamps(folder: &Path) -> Result<BTreeMap<String, FileStamp>> {
    let stamp = |name: String| FileStamp::of(&folder.join(&name)).map(|stamp| (name, stamp));
    convert::inputs(folder)?.into_iter().map(stamp).collect()
}
