//! Reads the cache of Hugging Face's own clients, and llama.cpp's, which has the same layout.
//!
//! ```text
//! models--OWNER--REPO/refs/main               the newest commit that was seen
//! models--OWNER--REPO/snapshots/COMMIT/PATH   a link to a blob, made once the blob is whole
//! ```

use std::path::PathBuf;

use kiln_base::files;

use super::listed_model::{ListedModel, ModelLocation};
use super::name::HubName;
use super::tags::GgufIndex;
use super::{Companions, DEFAULT_TAG, folders, hub_env};
use crate::convert;

/// Repositories keep their GGUFs at the top, or in a folder for each quantisation.
const MAX_DEPTH: usize = 3;

pub struct HubCache(Vec<PathBuf>);

/// The files of one commit that happen to have been downloaded.
pub struct HubSnapshot {
    pub repo: String,
    pub revision: String,
    pub folder: PathBuf,
}

impl HubCache {
    pub fn from_env() -> Self {
        let roots = [hub_env::cache(), folders::from_env("LLAMA_CACHE")];
        Self(roots.into_iter().flatten().collect())
    }

    /// Finds the GGUF for `name`, where no tag means the default tag.
    pub fn gguf(&self, name: &HubName) -> Option<PathBuf> {
        let tag = name.tag.as_deref().unwrap_or(DEFAULT_TAG);
        let snapshots = self.snapshots(Some(&name.repo));
        let in_snapshot =
            |snapshot: &HubSnapshot| Some(snapshot.folder.join(&snapshot.parts(tag)?[0]));
        snapshots.iter().find_map(in_snapshot)
    }

    /// The repository's GGUF, if just one of them has been downloaded.
    pub fn only_gguf(&self, repo: &str) -> Option<ListedModel> {
        let mut ggufs = self.models(Some(repo));
        ggufs.retain(|model| model.path.is_file());
        let has_several = |it: &HubSnapshot| GgufIndex::among(&it.paths()).count() > 1;
        let is_only = ggufs.len() == 1 && !self.snapshots(Some(repo)).iter().any(has_several);
        ggufs.pop().filter(|_| is_only)
    }

    pub fn checkpoint(&self, repo: &str) -> Option<HubSnapshot> {
        let mut snapshots = self.snapshots(Some(repo)).into_iter();
        snapshots.find(|snapshot| convert::is_convertible(&snapshot.folder))
    }

    pub fn list(&self) -> Vec<ListedModel> {
        self.models(None)
    }

    fn models(&self, only: Option<&str>) -> Vec<ListedModel> {
        let mut listed: Vec<_> = self
            .snapshots(only)
            .iter()
            .flat_map(HubSnapshot::list)
            .collect();
        // The sort is stable, so of several models with one name, this keeps the one that would
        // run.
        listed.sort_by(|a, b| a.name.cmp(&b.name));
        listed.dedup_by(|a, b| a.name == b.name);
        listed
    }

    /// Lists the snapshots of the repository `only`, or of all. Each repository's current commit
    /// comes first.
    fn snapshots(&self, only: Option<&str>) -> Vec<HubSnapshot> {
        let mut snapshots = Vec::new();
        let entries = |root| {
            folders::descendants(root, 1)
                .into_iter()
                .map(move |name| (root, name))
        };
        for (root, name) in self.0.iter().map(PathBuf::as_path).flat_map(entries) {
            let repo = name
                .strip_prefix("models--")
                .map(|rest| rest.replacen("--", "/", 1));
            let wanted = |repo: &String| only.is_none_or(|only| only.eq_ignore_ascii_case(repo));
            let Some(repo) = repo.filter(wanted) else {
                continue;
            };
            let folder = root.join(name);
            let current = files::map(&folder.join("refs/main"));
            let current = current.as_deref().unwrap_or_default().trim_ascii();
            let mut revisions = folders::descendants(&folder.join("snapshots"), 1);
            revisions.sort_by_key(|revision| revision.as_bytes() != current);
            snapshots.extend(revisions.into_iter().map(|revision| HubSnapshot {
                repo: repo.clone(),
                folder: folder.join("snapshots").join(&revision),
                revision,
            }));
        }
        snapshots
    }
}

impl HubSnapshot {
    fn paths(&self) -> Vec<String> {
        let levels = (1..=MAX_DEPTH).map(|depth| folders::descendants(&self.folder, depth));
        levels.flatten().collect()
    }

    /// The paths of the GGUF for `tag`, if every part has been downloaded.
    fn parts(&self, tag: &str) -> Option<Vec<String>> {
        let parts = GgufIndex::among(&self.paths()).find(tag)?;
        let is_whole = parts.iter().all(|part| self.folder.join(part).is_file());
        is_whole.then_some(parts)
    }

    fn list(&self) -> Vec<ListedModel> {
        let listed = |name, files: &[String], path| ListedModel {
            name,
            bytes: folders::size_of(&self.folder, files),
            place: ModelLocation::HubCache,
            id: None,
            path,
        };
        let mut all = Vec::new();
        for tag in GgufIndex::among(&self.paths()).tags() {
            if let Some(parts) = self.parts(tag) {
                let name = format!("{}:{tag}", self.repo);
                let mut model = listed(name, &parts, self.folder.join(&parts[0]));
                for companion in Companions::ALL
                    .kinds()
                    .flat_map(|it| it.of_file(&model.path))
                {
                    model.bytes += companion.metadata().map_or(0, |file| file.len());
                }
                all.push(model);
            }
        }
        if convert::is_convertible(&self.folder) {
            let inputs = convert::inputs(&self.folder).unwrap_or_default();
            all.push(listed(self.repo.clone(), &inputs, self.folder.clone()));
        }
        // Some old repositories have no owner, and so no name that Kiln takes.
        all.retain(|model| HubName::parse(&model.name).is_some());
        all
    }
}
