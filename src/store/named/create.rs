//! Makes a named model in Kiln's store, from files or from another model.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use kiln_base::progress::Progress;
use kiln_base::{Cause, Error, Result, files, quoted, system};
use kiln_formats::gguf::{Gguf, MAGIC, Metadata};

use super::{Digest, ModelSettings, Ollama, OllamaName, uploads};
use crate::companions::Companion;
use crate::convert::{self, Converter};
use crate::entry::{FileStamp, ModelOrigin};
use crate::layout::Store;
use crate::quantize::{QuantizeOptions, Quantizer, Recipe};
use crate::slot_lock::{NamedContent, SlotLock};
use crate::{LocatedModel, folders};

/// What a checkpoint is converted to unless a recipe is given, as in Ollama.
const DEFAULT_CONVERSION: &str = "F16";

/// What a new model is made of.
#[derive(Default)]
pub struct Blueprint {
    /// The model whose files and settings it starts from.
    pub base: Option<LocatedModel>,
    /// The model if there is no base, and any projectors: GGUF files, or a checkpoint.
    pub inputs: Vec<Input>,
    pub adapters: Vec<Input>,
    pub drafts: Vec<Input>,
    pub settings: ModelSettings,
    pub quantize: Option<Recipe>,
}

pub enum Input {
    /// A file or a folder.
    Path(PathBuf),
    /// An upload, with the name that the file has among the others.
    Upload { name: String, digest: Digest },
}

impl Input {
    /// Whether `path` has something to make a model of. Unlike elsewhere, a folder of GGUFs will do.
    pub fn has_weights(path: &Path) -> bool {
        crate::is_model(path) || !ggufs_in(path).is_empty()
    }
}

/// What a copy keeps of the model that it is a copy of.
pub(super) struct Original {
    id: String,
    /// Whether Ollama's store has it under the copy's name.
    is_migrated: bool,
}

/// Replaces any model of that name in Kiln's store.
pub fn create(
    name: &OllamaName,
    blueprint: Blueprint,
    progress: &dyn Progress,
) -> Result<LocatedModel> {
    create_in(&Store::from_env()?, name, blueprint, None, progress)
}

/// Gives a model another name. The copy has the same id, as in Ollama.
pub fn copy(
    source: LocatedModel,
    name: &OllamaName,
    progress: &dyn Progress,
) -> Result<LocatedModel> {
    let store = Store::from_env()?;
    // A copy onto itself would only forget where the model came from.
    if source.record.is_some() && files::folder_of(&source.path) == store.named_slot(name).folder {
        return Ok(source);
    }
    let namesake = Ollama::from_env().find(&name.to_string());
    let namesake = namesake.and_then(|it| it.model().ok()?.record);
    let original = source.record.as_ref().map(|record| Original {
        id: record.id.clone(),
        is_migrated: namesake.is_some_and(|it| it.id == record.id),
    });
    let blueprint = Blueprint {
        base: Some(source),
        ..Blueprint::default()
    };
    create_in(&store, name, blueprint, original, progress)
}

pub(super) fn create_in(
    store: &Store,
    name: &OllamaName,
    blueprint: Blueprint,
    original: Option<Original>,
    progress: &dyn Progress,
) -> Result<LocatedModel> {
    let lock = SlotLock::acquire(store.named_slot(name), &name.to_string(), progress)?;
    let mut builder = Builder {
        store,
        name,
        scratch: lock.downloads.join("inputs"),
        digests: BTreeMap::new(),
        progress,
    };
    builder.clear_scratch();
    let (model, settings) = builder.assemble(blueprint)?;
    let migrated = original.as_ref().is_some_and(|it| it.is_migrated);
    let id = original.map_or_else(|| id_of(&model, &settings), |it| Ok(it.id))?;
    let content = NamedContent {
        origin: ModelOrigin::Created {
            name: name.to_string(),
            id,
            migrated,
        },
        parts: Gguf::open(&model.path)?
            .paths()
            .map(PathBuf::from)
            .collect(),
        model,
        settings,
    };
    let created = lock.share(content, progress)?;
    for digest in builder.digests.values() {
        let _ = fs::remove_file(uploads::path(store, digest));
    }
    Ok(created)
}

struct Builder<'a> {
    store: &'a Store,
    name: &'a OllamaName,
    /// The folder for uploads under their names, and for what is converted or quantised.
    scratch: PathBuf,
    /// The uploads that were used.
    digests: BTreeMap<PathBuf, Digest>,
    progress: &'a dyn Progress,
}

impl Drop for Builder<'_> {
    fn drop(&mut self) {
        self.clear_scratch();
    }
}

impl Builder<'_> {
    fn clear_scratch(&self) {
        let _ = fs::remove_dir_all(&self.scratch);
    }

    fn assemble(&mut self, blueprint: Blueprint) -> Result<(LocatedModel, ModelSettings)> {
        fs::create_dir_all(&self.scratch).map_err(Error::io("create", &self.scratch))?;
        let mut model = blueprint.base.unwrap_or_default();
        let inherited = model.record.take().map(|record| ModelSettings {
            parent: Some(record.name)
                .filter(|it| *it != self.name.to_string())
                .or(record.settings.parent),
            ..record.settings
        });
        let (mut recipe, mut has_model) = (blueprint.quantize, model.path != Path::new(""));
        if has_model && is_projector(&require_gguf(&model.path, "a model")?)? {
            return Err(Error::Input(format!(
                "{} is a projector; give the model that it belongs to",
                shown(&model.path)
            )));
        }
        let mut projectors = Vec::new();
        for path in self.gather(blueprint.inputs, "model")? {
            let path = match path.is_dir() {
                true => self.convert(&path, recipe.take())?,
                false => path,
            };
            let metadata = require_gguf(&path, "a model")?;
            if metadata.get("general.type")? == Some("adapter") {
                model.adapters.push(path);
            } else if is_projector(&metadata)? {
                projectors.push(path);
            } else if metadata.get::<usize>("split.no")? > Some(0) && has_model {
                // The first part brings the others along.
            } else if std::mem::replace(&mut has_model, true) {
                return Err(Error::Input(
                    "FROM has more than one model; name one".into(),
                ));
            } else {
                model.projectors = Companion::Projector.of_file(&path);
                model.path = path;
            }
        }
        if !has_model {
            return Err(Error::Input(
                "FROM has no language model; name a GGUF file, a checkpoint or a model".into(),
            ));
        }
        model.draft_head = Companion::DraftHead.of_file(&model.path).pop();
        // A projector that is named replaces the one that the model came with.
        if !projectors.is_empty() {
            model.projectors = projectors;
        }
        for path in self.gather(blueprint.adapters, "adapter")? {
            if require_gguf(&path, "an adapter")?.get("general.type")? != Some("adapter") {
                return Err(Error::Input(format!(
                    "{} is not a LoRA adapter; name it in FROM",
                    shown(&path)
                )));
            }
            model.adapters.push(path);
        }
        for path in self.gather(blueprint.drafts, "draft")? {
            require_gguf(&path, "a draft model")?;
            model.drafts = vec![path];
        }
        if let Some(recipe) = recipe {
            model.path = self.quantize(&model.path, recipe)?;
        }
        model.digests.extend(self.digests.clone());
        Ok((
            model,
            blueprint.settings.over(inherited.unwrap_or_default()),
        ))
    }

    /// Returns the files that the inputs stand for, and the folders of checkpoints.
    fn gather(&mut self, inputs: Vec<Input>, role: &str) -> Result<Vec<PathBuf>> {
        let (folder, mut paths) = (self.scratch.join(role), Vec::new());
        for input in inputs {
            match input {
                Input::Path(path) => paths.push(path),
                Input::Upload { name, digest } => self.place(&folder, &name, digest)?,
            }
        }
        paths.extend(folder.exists().then_some(folder));
        let expand = |path: PathBuf| {
            let ggufs = ggufs_in(&path);
            match ggufs.is_empty() || convert::inputs(&path).is_ok() {
                true => vec![path],
                false => ggufs,
            }
        };
        Ok(paths.into_iter().flat_map(expand).collect())
    }

    /// Gives an upload its name, which is how a checkpoint's files and a model's parts are found.
    fn place(&mut self, folder: &Path, name: &str, digest: Digest) -> Result<()> {
        if name.split('/').count() > 2 || !name.split('/').all(files::is_plain_name) {
            let name = quoted(name);
            return Err(Error::Input(format!(
                "{name} is not a file's name; give it without its folders"
            )));
        }
        let source = uploads::find(self.store, &digest).ok_or_else(|| {
            Error::Input(format!(
                "there is no file with the digest {digest}; upload it first"
            ))
        })?;
        let path = folder.join(name);
        let parent = files::folder_of(&path);
        fs::create_dir_all(parent).map_err(Error::io("create", parent))?;
        files::link_or_copy(&source, &path, self.progress)?;
        self.digests.insert(path, digest);
        Ok(())
    }

    fn convert(&self, folder: &Path, recipe: Option<Recipe>) -> Result<PathBuf> {
        let recipe = recipe.map_or_else(|| Recipe::from_name(DEFAULT_CONVERSION), Ok)?;
        convert::inputs(folder)?;
        let (converter, output) = (Converter::new(folder)?, self.scratch.join("converted.gguf"));
        converter.write(
            converter.metadata(&self.name.model)?,
            recipe,
            &output,
            self.progress,
        )?;
        Ok(output)
    }

    fn quantize(&self, source: &Path, recipe: Recipe) -> Result<PathBuf> {
        let options = QuantizeOptions {
            recipe,
            adjustments: Default::default(),
            imatrix: None,
            allow_requantize: false,
        };
        let (model, output) = (Gguf::open(source)?, self.scratch.join("quantized.gguf"));
        let quantizer =
            Quantizer::new(&model, &options, self.progress).map_err(|error| {
                match error.cause() {
                    Some(Cause::AlreadyQuantized { .. }) => Error::Input(
                        "the model is quantised already; start from F16, BF16 or F32".into(),
                    ),
                    _ => error,
                }
            })?;
        quantizer.write(&output, system::default_threads(), self.progress)?;
        Ok(output)
    }
}

fn ggufs_in(folder: &Path) -> Vec<PathBuf> {
    let names = folders::descendants(folder, 1).into_iter();
    let paths = names.map(|name| folder.join(name));
    paths.filter(|it| files::starts_with(it, MAGIC)).collect()
}

/// A hash of the settings and the files. A file without a known digest counts by its size and
/// time, because hashing weights would take far longer than linking them.
fn id_of(model: &LocatedModel, settings: &ModelSettings) -> Result<String> {
    let mut parts = vec![serde_json::json!(settings)];
    let others = [&model.adapters, &model.projectors, &model.drafts]
        .into_iter()
        .flatten();
    for path in others.chain(&model.draft_head).chain([&model.path]) {
        parts.push(match model.digests.get(path) {
            Some(digest) => digest.hex().into(),
            None => serde_json::json!(FileStamp::of(path)?),
        });
    }
    Ok(Digest::of(serde_json::Value::from(parts).to_string())
        .hex()
        .into())
}

/// Only the last name, since the folders of an upload mean nothing to its client.
fn shown(path: &Path) -> String {
    quoted(&path.file_name().unwrap_or_default().to_string_lossy())
}

fn require_gguf(path: &Path, what: &str) -> Result<Metadata> {
    path.metadata().map_err(Error::io("open", path))?;
    if !files::starts_with(path, MAGIC) {
        let name = shown(path);
        return Err(Error::Input(format!(
            "{name} is not a GGUF file; give {what} in that format"
        )));
    }
    Ok(Gguf::open_any(path)?.metadata)
}

fn is_projector(metadata: &Metadata) -> Result<bool> {
    Ok(
        matches!(metadata.get("general.type")?, Some("projector" | "mmproj"))
            || metadata.get("general.architecture")? == Some("clip"),
    )
}
