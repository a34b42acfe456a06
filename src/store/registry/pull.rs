//! Brings a registry's model into the store.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use indicatif::DecimalBytes;
use kiln_base::progress::Progress;
use kiln_base::{Error, Result, files};
use kiln_formats::gguf::MAGIC;
use sha2::{Digest as _, Sha256};

use super::Registry;
use crate::entry::{ModelOrigin, StoreEntry};
use crate::layout::Store;
use crate::named::manifest::{Blob, Kind, Manifest};
use crate::named::{Digest, Ollama, sharing};
use crate::slot_lock::{NamedContent, SlotLock};
use crate::{Companions, LocatedModel, folders};

/// Stores the model that the name means now, in place of any that it meant before.
pub fn pull(
    store: &Store,
    ollama: &Ollama,
    registry: &Registry,
    wanted: Companions,
    progress: &dyn Progress,
) -> Result<LocatedModel> {
    let mut manifest = registry.manifest(progress)?;
    if !wanted.projector {
        manifest.blobs.retain(|blob| blob.kind != Kind::Projector);
    }
    let (slot, name) = (store.named_slot(&registry.name), &manifest.name);
    let folder = slot.folder.clone();
    let lock = SlotLock::acquire(slot, name, progress)?;
    let is_current = |it: &LocatedModel| {
        it.record
            .as_ref()
            .is_some_and(|it| it.id == manifest.id.hex())
            && it.projectors.len() >= manifest.of_kind(Kind::Projector).count()
    };
    if let Some(model) = StoreEntry::locate(&folder).filter(is_current) {
        return Ok(model);
    } else if let Some(entry) = StoreEntry::read_unchecked(&folder)?
        && let ModelOrigin::Created {
            migrated: false, ..
        } = entry.origin
    {
        return Err(Error::Input(format!(
            "{name} was created on this computer, and the registry has another model of that name; \
             remove yours first, after copying it if you want to keep it"
        )));
    }

    // Several layers may have the same content.
    let blobs: BTreeMap<_, _> = manifest.blobs.iter().map(|it| (&it.digest, it)).collect();
    let (mut missing, mut found) = (Vec::new(), BTreeMap::new());
    for (digest, blob) in blobs {
        let elsewhere = sharing::stored_files(store, digest)
            .into_iter()
            .chain(ollama.blobs(digest));
        let mut elsewhere = elsewhere.filter(|_| blob.kind.is_gguf());
        match elsewhere.find(|path| has_content(path, blob, progress)) {
            Some(path) => drop(found.insert(digest.clone(), path)),
            None => missing.push(blob),
        }
    }
    download(store, registry, &missing, &lock.downloads, progress)?;

    // A file that is shared stays out of the downloads, where a later run would write to it.
    let place = |digest: &Digest| {
        found
            .get(digest)
            .cloned()
            .unwrap_or_else(|| lock.downloads.join(digest.file_name()))
    };
    let (model, settings) = read(&manifest, &place).or_else(|error| {
        lock.discard_downloads()?;
        Err(error)
    })?;
    let content = NamedContent {
        origin: ModelOrigin::Registry {
            name: name.clone(),
            id: manifest.id.hex().into(),
        },
        parts: vec![model.path.clone()],
        model,
        settings,
    };
    lock.share(content, progress)
}

fn download(
    store: &Store,
    registry: &Registry,
    blobs: &[&Blob],
    folder: &Path,
    progress: &dyn Progress,
) -> Result<()> {
    let total = blobs.iter().map(|it| it.size).fold(0, u64::saturating_add);
    let names = blobs.iter().map(|it| it.digest.file_name());
    let names = Vec::from_iter(names.flat_map(|name| [format!("{name}.part"), name]));
    files::require_space(
        &store.root,
        total.saturating_sub(folders::size_of(folder, &names)),
    )?;
    let (size, name, root) = (DecimalBytes(total), &registry.name, store.root.display());
    progress.notice(&format!("downloading {size} for {name} into {root}"));
    progress.during("downloading", total, || {
        blobs
            .iter()
            .try_for_each(|blob| registry.download(blob, folder, progress))
    })
}

fn read(
    manifest: &Manifest,
    place: &dyn Fn(&Digest) -> PathBuf,
) -> Result<(LocatedModel, crate::ModelSettings)> {
    let mut weights = manifest.blobs.iter().filter(|blob| blob.kind.is_gguf());
    if !weights.all(|blob| files::starts_with(&place(&blob.digest), MAGIC)) {
        return Err(Error::Hub(format!(
            "the weights of {} are not in GGUF; choose another tag or model",
            manifest.name
        )));
    }
    let mut model = manifest.read(place, SystemTime::now())?;
    let settings = model.record.take().map(|record| record.settings);
    Ok((model, settings.unwrap_or_default()))
}

/// Checks a file that is on this computer already, since anything may have happened to it.
fn has_content(path: &Path, blob: &Blob, progress: &dyn Progress) -> bool {
    let hash = || -> io::Result<Digest> {
        progress.notice(&format!("checking {}, to use it again", path.display()));
        let mut hasher = Sha256::new();
        io::copy(
            &mut io::BufReader::with_capacity(1 << 20, File::open(path)?),
            &mut hasher,
        )?;
        Ok(hasher.into())
    };
    path.metadata()
        .is_ok_and(|file| file.is_file() && file.len() == blob.size)
        && hash().is_ok_and(|digest| digest == blob.digest)
}
