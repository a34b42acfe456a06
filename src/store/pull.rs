//! Brings a model from the hub into the store: a GGUF as it is, or a checkpoint converted.

use std::path::PathBuf;

use indicatif::DecimalBytes;

use super::entry::Origin;
use super::layout::Store;
use super::name::HubName;
use super::work::Work;
use crate::convert::{CONFIG, Converter, DESCRIPTION_FILES, Weights};
use crate::error::{Error, Result};
use crate::hub::{Ggufs, Hub, RemoteFile, Repository};
use crate::progress::{Progress, Silent};
use crate::quant::Encoder;

const DEFAULT_TAG: &str = "Q4_K_M";

enum Choice {
    /// The paths of its parts.
    Gguf(Vec<String>),
    Checkpoint(Weights, &'static Encoder),
}

pub fn pull(store: &Store, hub: &Hub, name: &HubName, progress: &dyn Progress) -> Result<PathBuf> {
    let repository = hub.repository(&name.repo, progress)?;
    let paths = repository.paths();
    let ggufs = Ggufs::among(&paths);
    let default = default_tag(&ggufs);
    let tag = name.tag.as_deref().unwrap_or(&default);
    let choice = choose(&ggufs, Weights::among(&paths, &name.repo), name, tag)?;

    let label = format!("{}:{tag}", name.repo);
    let work = Work::begin(store.hub_slot(&name.repo, tag), &label, progress)?;
    if let Some((_, model)) = work.stored() {
        return Ok(model);
    }
    let origin = Origin::Hub {
        repo: name.repo.clone(),
        revision: repository.revision.clone(),
        default: tag == default,
    };
    let pull = Pull {
        repository: &repository,
        work,
        progress,
        store,
        label,
    };
    match choice {
        Choice::Gguf(parts) => pull.gguf(&parts, origin),
        Choice::Checkpoint(weights, encoder) => pull.checkpoint(weights, encoder, origin),
    }
}

fn default_tag(ggufs: &Ggufs) -> String {
    match Vec::from_iter(ggufs.tags())[..] {
        _ if ggufs.find(DEFAULT_TAG).is_some() => DEFAULT_TAG.into(),
        [only] => only.into(),
        _ => Encoder::Q8_0.tag(),
    }
}

fn choose(ggufs: &Ggufs, weights: Result<Weights>, name: &HubName, tag: &str) -> Result<Choice> {
    if let Some(parts) = ggufs.find(tag) {
        return Ok(Choice::Gguf(parts));
    }
    let mut tags: Vec<_> = ggufs.tags().into_iter().map(String::from).collect();
    match weights {
        Ok(weights) => {
            if let Some(encoder) = Encoder::ALL
                .into_iter()
                .find(|encoder| encoder.tag() == tag)
            {
                return Ok(Choice::Checkpoint(weights, encoder));
            }
            tags.extend(Encoder::ALL.map(Encoder::tag));
            tags.sort();
            tags.dedup();
        }
        Err(no_model) if tags.is_empty() => return Err(no_model),
        Err(_) => {}
    }
    let (repo, tags) = (&name.repo, tags.join(", "));
    let missing = name.tag.as_deref().unwrap_or(DEFAULT_TAG);
    Err(Error::Hub(format!(
        "{repo} has no {missing}; give {repo}:TAG with one of {tags}"
    )))
}

struct Pull<'a> {
    repository: &'a Repository<'a>,
    work: Work,
    progress: &'a dyn Progress,
    store: &'a Store,
    label: String,
}

impl Pull<'_> {
    fn gguf(&self, parts: &[String], origin: Origin) -> Result<PathBuf> {
        let files = self.look_up(parts)?;
        self.announced(&files, || self.download(&files, self.progress))?;
        let names: Vec<_> = files.iter().map(RemoteFile::name).collect();
        self.work.keep(&names, origin)
    }

    /// Fetches in three rounds, so that each reason to refuse is found as cheaply as it can be.
    fn checkpoint(
        &self,
        weights: Weights,
        encoder: &'static Encoder,
        origin: Origin,
    ) -> Result<PathBuf> {
        let folder = &self.work.downloads;
        let listed = self.repository.paths();
        // The converter goes by which files exist, and an earlier commit may have had others.
        for name in DESCRIPTION_FILES
            .into_iter()
            .chain([Weights::Single.head()])
        {
            if !listed.contains(&name) {
                let _ = std::fs::remove_file(folder.join(name));
            }
        }
        let index = (weights == Weights::Sharded).then(|| weights.head());
        self.download(&self.look_up([CONFIG].into_iter().chain(index))?, &Silent)?;
        let converter = Converter::new(folder)?;

        let wanted = |name: &&str| *name != CONFIG && listed.contains(name);
        let mut files = self.look_up(DESCRIPTION_FILES.into_iter().filter(wanted))?;
        let described = files.len();
        files.extend(self.look_up(weights.files(folder)?)?);
        let metadata = self.announced(&files, || {
            self.download(&files[..described], self.progress)?;
            let metadata = converter.metadata(self.repository.name)?;
            self.download(&files[described..], self.progress)?;
            Ok(metadata)
        })?;
        self.work
            .convert(&converter, metadata, encoder, origin, self.progress)
    }

    fn look_up(&self, paths: impl IntoIterator<Item: AsRef<str>>) -> Result<Vec<RemoteFile>> {
        let file = |path: &str| self.repository.file(path, self.progress);
        paths.into_iter().map(|path| file(path.as_ref())).collect()
    }

    fn download(&self, files: &[RemoteFile], progress: &dyn Progress) -> Result<()> {
        let download = |file| {
            self.repository
                .download(file, &self.work.downloads, progress)
        };
        files.iter().try_for_each(download)
    }

    fn announced<T>(&self, files: &[RemoteFile], fetch: impl FnOnce() -> Result<T>) -> Result<T> {
        let total = files
            .iter()
            .map(|file| file.size)
            .fold(0, u64::saturating_add);
        let (size, root) = (DecimalBytes(total), self.store.root.display());
        self.progress.notice(&format!(
            "downloading {size} for {} into {root}",
            self.label
        ));
        self.progress.during("downloading", total, fetch)
    }
}
