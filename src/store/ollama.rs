//! Reads Ollama's store.
//!
//! ```text
//! manifests/HOST/NAMESPACE/MODEL/TAG   JSON that lists the model's layers
//! blobs/sha256-DIGEST                  a layer: the GGUF, the system prompt, the parameters...
//! ```

use std::env;
use std::path::{Path, PathBuf};

use kiln_base::{Error, Result, files};
use serde::Deserialize;

use super::folders;
use super::listed_model::{ListedModel, ModelLocation};
use super::presets::Presets;

/// The host and the namespace of a name that leaves them out.
const DEFAULTS: [&str; 2] = ["registry.ollama.ai", "library"];
const MEDIA_TYPE: &str = "application/vnd.ollama.image.";
/// The size limit for a manifest, a system prompt or a file of parameters.
const MAX_TEXT_BYTES: usize = 16 << 20;

/// The folders in which Ollama may keep its models.
pub struct Ollama(Vec<PathBuf>);

pub struct OllamaManifest {
    root: PathBuf,
    /// The path under `manifests`, which is `HOST/NAMESPACE/MODEL/TAG`.
    key: String,
}

#[derive(Deserialize)]
struct ManifestJson {
    layers: Option<Vec<ManifestLayer>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ManifestLayer {
    media_type: String,
    digest: String,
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
        let (path, tag) = tagged.unwrap_or((name, "latest"));
        let omitted = DEFAULTS.len().checked_sub(path.matches('/').count())?;
        let key = [&DEFAULTS[..omitted], &[path, tag]].concat().join("/");
        self.manifests()
            .find(|manifest| manifest.key.eq_ignore_ascii_case(&key))
    }

    /// The models that have a GGUF. Those that run in Ollama's cloud have none.
    pub fn list(&self) -> impl Iterator<Item = ListedModel> {
        self.manifests().filter_map(|manifest| {
            let path = manifest.layer("model").ok()??;
            Some(ListedModel {
                name: manifest.name(),
                bytes: path.metadata().ok()?.len(),
                place: ModelLocation::Ollama,
                path,
            })
        })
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

    pub fn model(&self) -> Result<PathBuf> {
        let unusable = |fault| {
            let name = self.name();
            Error::Unsupported(format!("Ollama's {name} {fault}; use a GGUF of the model"))
        };
        if self.layer("adapter")?.is_some() {
            return Err(unusable("has a LoRA adapter, which Kiln cannot apply"));
        }
        (self.layer("model")?).ok_or_else(|| unusable("has no GGUF on this computer"))
    }

    pub fn presets<S: serde::de::DeserializeOwned + Default>(&self) -> Result<Presets<S>> {
        let text = |kind| self.layer(kind)?.map(|blob| self.read(&blob)).transpose();
        let mut presets: Presets<S> = match text("params")? {
            Some(json) => serde_json::from_str(&json).map_err(|_| self.damaged("parameters"))?,
            None => Presets::default(),
        };
        presets.system = text("system")?;
        if self.layer("messages")?.is_some() {
            presets.others.insert("messages".into(), Default::default());
        }
        Ok(presets)
    }

    /// Finds the blob of the layer of this kind. As in Ollama, the last of several wins.
    fn layer(&self, kind: &str) -> Result<Option<PathBuf>> {
        let json = self.read(&self.root.join("manifests").join(&self.key))?;
        let ManifestJson { layers } =
            serde_json::from_str(&json).map_err(|_| self.damaged("manifest"))?;
        let is_wanted =
            |layer: &ManifestLayer| layer.media_type.strip_prefix(MEDIA_TYPE) == Some(kind);
        let Some(layer) = layers.into_iter().flatten().rfind(is_wanted) else {
            return Ok(None);
        };
        let name = layer.digest.replace(':', "-");
        let blob = self.root.join("blobs").join(&name);
        match files::is_plain_name(&name) && blob.is_file() {
            true => Ok(Some(blob)),
            false => Err(self.damaged(&format!("{kind} layer"))),
        }
    }

    fn read(&self, path: &Path) -> Result<String> {
        match files::map(path)? {
            bytes if bytes.len() > MAX_TEXT_BYTES => Err(self.damaged("settings")),
            bytes => Ok(String::from_utf8_lossy(&bytes).into()),
        }
    }

    fn damaged(&self, part: &str) -> Error {
        let name = self.name();
        Error::Input(format!(
            "cannot read the {part} of Ollama's {name}; pull or create it again with Ollama"
        ))
    }
}
