//! Builds a model in a staging folder, under a lock, and moves it into the store with one rename.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use kiln_base::progress::Progress;
use kiln_base::{Error, Result, files};
use kiln_formats::gguf::Metadata;

use super::entry::{ModelOrigin, StoreEntry};
use super::layout::StoreSlot;
use crate::convert::Converter;
use crate::quantize::Recipe;

const CONVERTED: &str = "model.gguf";

/// An exclusive lock on a slot, through which the slot is filled or emptied. The system releases
/// the lock when its process ends, however it ends.
pub struct SlotLock {
    slot: StoreSlot,
    pub downloads: PathBuf,
    staging: PathBuf,
    _lock: File,
}

impl SlotLock {
    /// Locks the slot, waiting for any other process that holds it. That process may have filled
    /// the slot, so the caller should look in it again.
    pub fn acquire(slot: StoreSlot, name: &str, progress: &dyn Progress) -> Result<Self> {
        let (downloads, staging) = (slot.downloads(), slot.staging());
        create(&slot.work)?;
        // The lock's file is never removed: a waiter and a newcomer would then lock different ones.
        let path = slot.work.join("lock");
        let lock = File::create(&path).map_err(Error::io("write", &path))?;
        let locked = lock.try_lock().or_else(|error| match error {
            TryLockError::Error(error) => Err(error),
            TryLockError::WouldBlock => {
                progress.notice(&format!(
                    "waiting for another Kiln that is preparing {name}"
                ));
                lock.lock()
            }
        });
        locked.map_err(Error::io("lock", &path))?;
        remove(&staging)?;
        create(&staging)?;
        create(&downloads)?;
        Ok(Self {
            slot,
            downloads,
            staging,
            _lock: lock,
        })
    }

    /// Reads the slot's current entry.
    pub fn stored(&self) -> Option<(StoreEntry, PathBuf)> {
        StoreEntry::read(&self.slot.folder)
    }

    /// Fills the slot with a conversion.
    pub fn convert(
        &self,
        converter: &Converter,
        metadata: Metadata,
        recipe: Recipe,
        origin: ModelOrigin,
        progress: &dyn Progress,
    ) -> Result<PathBuf> {
        converter.write(metadata, recipe, &self.staging.join(CONVERTED), progress)?;
        self.publish(&[CONVERTED], origin, Some(env!("CARGO_PKG_VERSION")))
    }

    /// Fills the slot with these downloads.
    #[cfg(feature = "hub")]
    pub fn keep(&self, names: &[&str], origin: ModelOrigin) -> Result<PathBuf> {
        for name in names {
            rename(&self.downloads.join(name), &self.staging.join(name))?;
        }
        self.publish(names, origin, None)
    }

    pub fn discard_downloads(&self) -> Result<()> {
        remove(&self.downloads)
    }

    /// Takes the model out in one rename, and then deletes it and the downloads.
    pub fn empty(&self) -> Result<()> {
        self.discard_downloads()?;
        if self.slot.folder.symlink_metadata().is_ok() {
            rename(&self.slot.folder, &self.downloads)?;
        }
        remove(&self.downloads)
    }

    fn publish(
        &self,
        names: &[&str],
        origin: ModelOrigin,
        converted_by: Option<&str>,
    ) -> Result<PathBuf> {
        let mut files = BTreeMap::new();
        for &name in names {
            let path = self.staging.join(name);
            files.insert(
                name.into(),
                path.metadata().map_err(Error::io("read", &path))?.len(),
            );
        }
        let entry = StoreEntry {
            origin,
            converted_by: converted_by.map(str::to_owned),
            files,
        };
        entry.write(&self.staging)?;

        let folder = &self.slot.folder;
        create(files::folder_of(folder))?;
        self.empty()?;
        rename(&self.staging, folder)?;
        Ok(folder.join(names[0]))
    }
}

impl Drop for SlotLock {
    fn drop(&mut self) {
        // Whatever cannot be removed here is cleared by the next `acquire`. The downloads' folder
        // is removed only if it is empty.
        let _ = remove(&self.staging);
        let _ = fs::remove_dir(&self.downloads);
    }
}

fn create(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).map_err(Error::io("create", folder))
}

fn rename(from: &Path, to: &Path) -> Result<()> {
    fs::rename(from, to).map_err(Error::io("move", from))
}

fn remove(folder: &Path) -> Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome.map_err(Error::io("remove", folder)),
    }
}
