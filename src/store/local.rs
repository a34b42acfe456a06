//! Converts a checkpoint's folder into the store, and again only when its files change.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use super::entry::{Entry, Origin, Stamp};
use super::layout::Store;
use super::work::Work;
use crate::convert::{Converter, DESCRIPTION_FILES, Weights};
use crate::error::{Error, Result};
use crate::progress::Progress;
use crate::quant::Encoder;

pub fn convert(store: &Store, folder: &Path, progress: &dyn Progress) -> Result<PathBuf> {
    let encoder = &Encoder::Q8_0;
    let canonical = folder.canonicalize().map_err(Error::io("open", folder))?;
    // Stamped before converting, so that a file which changes meanwhile is noticed next time.
    let origin = Origin::Folder {
        path: canonical.to_string_lossy().into(),
        inputs: stamps(folder)?,
    };
    let current = |(entry, model): (Entry, PathBuf)| (entry.origin == origin).then_some(model);
    let slot = store.local_slot(&canonical, &encoder.tag());
    if let Some(model) = Entry::read(&slot.folder).and_then(current) {
        return Ok(model);
    }

    let name = canonical.file_name().unwrap_or_default().to_string_lossy();
    let converter = Converter::new(folder)?;
    let metadata = converter.metadata(&name)?;
    let notice = format!(
        "converting {} into {}",
        folder.display(),
        slot.folder.display()
    );
    let work = Work::begin(slot, &name, progress)?;
    if let Some(model) = work.stored().and_then(current) {
        return Ok(model);
    }
    progress.notice(&notice);
    work.convert(&converter, metadata, encoder, origin, progress)
}

fn stamps(folder: &Path) -> Result<BTreeMap<String, Stamp>> {
    let weights = Weights::in_folder(folder)?;
    let others = DESCRIPTION_FILES.into_iter().chain([weights.head()]);
    let others = others
        .filter(|name| folder.join(name).exists())
        .map(String::from);
    let stamp = |name: String| {
        let path = folder.join(&name);
        let file = path.metadata().map_err(Error::io("open", &path))?;
        let modified = file.modified().map_err(Error::io("open", &path))?;
        let stamp = Stamp {
            size: file.len(),
            modified_ns: modified
                .duration_since(UNIX_EPOCH)
                .map_or(0, |age| age.as_nanos() as u64),
        };
        Ok((name, stamp))
    };
    others.chain(weights.files(folder)?).map(stamp).collect()
}
