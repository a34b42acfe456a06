//! Reads Ollama's store.
//!
//! ```text
//! manifests/HOST/NAMESPACE/MODEL/TAG   JSON that lists the model's layers
//! blobs/sha256-DIGEST                  a layer: the GGUF, the system prompt, the parameters...
//! ```

use std::env;
use std::path::{Path, PathBuf};

use kiln_base::{Error, Result, files};

use super::Digest;
use super::manifest::{Kind, Manifest};
use super::name::{DEFAULT_HOST, DEFAULT_NAMESPACE, DEFAULT_TAG};
use crate::listed_model::{ListedModel, ModelLocation};
use crate::{LocatedModel, folders};

/// The host and the namespace of a name that leaves them out.
const DEFAULTS: [&str; 2] = [DEFAULT_HOST, DEFAULT_NAMESPACE];

/// The folders in which Ollama may keep its models.
pub struct Ollama(pub(crate) Vec<PathBuf>);

pub struct OllamaManifest {
    root: PathBuf,
    /// The path under `manifests`, which is `HOST/NAMESPACE/MODEL/TAG`.
    key: String,
}

impl Ollama {
    pub fn from_env() -> Self {
        if let Some(root) = folders::from_env("OLLAMA_MODELS") {
            return Self(vec![root]);
        }
        // On Linux, Ollama's installer makes a service with a home of its own.
        let service = cfg!(target_os = "linux").then(|| "/usr/share/ollama".into());
        let homes = env::home_dir().into_iter().chain(service);
        Self(homes.map(|home| home.join(".ollama/models")).collect())
    }

    /// `name` is `[[HOST/]NAMESPACE/]MODEL[:TAG]`, in any case.
    pub fn find(&self, name: &str) -> Option<OllamaManifest> {
        let tagged = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
        let (path, tag) = tagged.unwrap_or((name, DEFAULT_TAG));
        let omitted = DEFAULTS.len().checked_sub(path.matches('/').count())?;
        let key = [&DEFAULTS[..omitted], &[path, tag]].concat().join("/");
        self.manifests()
            .find(|manifest| manifest.key.eq_ignore_ascii_case(&key))
    }

    /// The models that have a GGUF. Those that run in Ollama's cloud have none.
    pub fn list(&self) -> impl Iterator<Item = ListedModel> {
        self.manifests().filter_map(|stored| {
            let manifest = stored.read().ok()?;
            let model = manifest.of_kind(Kind::Model).next()?;
            let path = blob(&stored.root, &model.digest);
            let projectors = manifest.of_kind(Kind::Projector).map(|it| it.size);
            Some(ListedModel {
                bytes: projectors.fold(path.metadata().ok()?.len(), u64::saturating_add),
                place: ModelLocation::Ollama,
                path,
                id: Some(manifest.id.hex().into()),
                name: manifest.name,
            })
        })
    }

    /// The places where Ollama would have this blob.
    #[cfg(feature = "hub")]
    pub fn blobs(&self, digest: &Digest) -> impl Iterator<Item = PathBuf> {
        (self.0.iter()).map(|root| blob(root, digest))
    }

    fn manifests(&self) -> impl Iterator<Item = OllamaManifest> {
        self.0.iter().flat_map(|root| {
            let keys = folders::descendants(&root.join("manifests"), 4).into_iter();
            keys.map(|key| OllamaManifest {
                root: root.clone(),
                key,
            })
        })
    }
}

impl OllamaManifest {
    /// Returns the model's name as `ollama list` shows it.
    fn name(&self) -> String {
        let (path, tag) = self.key.rsplit_once('/').unwrap_or_default();
        let without = |count| path.strip_prefix(&format!("{}/", DEFAULTS[..count].join("/")));
        format!("{}:{tag}", without(2).or(without(1)).unwrap_or(path))
    }

    fn path(&self) -> PathBuf {
        self.root.join("manifests").join(&self.key)
    }

    fn read(&self) -> Result<Manifest> {
        let remedy = "pull or create it again with Ollama";
        Manifest::parse(self.name(), &files::map(&self.path())?, remedy)
    }

    pub fn model(&self) -> Result<LocatedModel> {
        let path = self.path();
        let modified = path.metadata().and_then(|file| file.modified());
        let modified = modified.map_err(Error::io("open", &path))?;
        self.read()?
            .read(&|digest| blob(&self.root, digest), modified)
    }
}

fn blob(root: &Path, digest: &Digest) -> PathBuf {
    root.join("blobs").join(digest.file_name())
}
