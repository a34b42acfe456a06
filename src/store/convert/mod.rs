//! Converts a Hugging Face checkpoint, a folder of safetensors and JSON files, to GGUF.
//!
//! The keys, tensor names and row order are those of llama.cpp's converter, so either engine runs
//! the result. What differs between architectures is a table in [`families`].

mod checkpoint;
mod config;
mod experts;
mod families;
#[cfg(test)]
pub mod fixture;
mod lfs;
mod mapping;
#[cfg(test)]
mod media_tests;
mod pooling;
mod projector;
mod rope;
mod sampling;
#[cfg(test)]
mod tests;
mod text_file;
mod tokenizer;
mod transcode;

use std::path::{Path, PathBuf};

use kiln_base::progress::Progress;
use kiln_base::{Error, Result, files};
use kiln_formats::gguf::{self, Metadata, TensorInfo};

use crate::projectors;
use crate::quantize::Recipe;
use checkpoint::SafetensorsFiles;
use config::Config;
use families::{Family, Positions};
use projector::Projector;
use rope::RopeConfig;
use transcode::TranscodeJob;

pub use checkpoint::inputs;
#[cfg(feature = "hub")]
pub use checkpoint::{CONFIG, DESCRIPTION_FILES, WeightFiles};

/// Whether `folder` has all that a conversion reads, and an architecture that Kiln converts.
pub fn is_convertible(folder: &Path) -> bool {
    let all_there = |names: Vec<String>| names.iter().all(|name| folder.join(name).exists());
    inputs(folder).is_ok_and(all_there)
        && tokenizer::is_in(folder)
        && Converter::new(folder).is_ok()
}

/// A checkpoint's architecture and sizes, known to be convertible. Only `config.json` is needed
/// for it, so a checkpoint can be refused before its weights are downloaded.
pub struct Converter<'a> {
    folder: &'a Path,
    family: &'static Family,
    config: Config,
    rope: Option<RopeConfig>,
    /// The keys that come from `config.json`.
    architecture: Metadata,
}

impl<'a> Converter<'a> {
    pub fn new(folder: &'a Path) -> Result<Self> {
        let mut config = Config::read(&folder.join(checkpoint::CONFIG))?;
        checkpoint::refuse_quantised(&config)?;
        let family = Family::of(&config)?;
        // A multimodal checkpoint may tie its embeddings outside the text model's section.
        let is_tied = config.flag("tie_word_embeddings")?;
        config.lift("text_config")?;
        family.network().complete(&mut config)?;
        // A model for embeddings has no output matrix, whatever its settings say.
        if pooling::read(folder)?.is_some() || is_tied || Family::is_headless(&config)? {
            config.set("tie_word_embeddings", true.into());
        }
        let rope = match family.positions {
            Positions::Learned => None,
            Positions::Rotary(scalings) => Some(RopeConfig::read(&config, scalings)?),
        };
        let mut architecture = Metadata::default();
        architecture.set("general.architecture", family.architecture);
        family.network().describe(&config, &mut architecture)?;
        if let Some(rope) = &rope {
            rope.describe(family.architecture, &mut architecture);
        }
        Ok(Self {
            folder,
            family,
            config,
            rope,
            architecture,
        })
    }

    /// Estimates the size of the result from `config.json` alone.
    #[cfg(feature = "hub")]
    pub fn estimate(&self, recipe: Recipe) -> Result<u64> {
        /// The typical size of a token's text, its type, and its score or merge.
        const TOKEN_BYTES: u64 = 36;
        let modules = mapping::modules(&self.family.network(), &self.config)?;
        let required = modules.iter().filter(|module| !module.optional);
        let mut tensors: Vec<_> = required.map(mapping::ExpectedModule::weight).collect();
        recipe.apply(&mut self.architecture.clone(), &mut tensors);
        let projector = Projector::new(self.family, &self.config).ok().flatten();
        tensors.extend(
            projector
                .and_then(|it| it.weights().ok())
                .into_iter()
                .flatten(),
        );
        Ok(bytes_of(&tensors) + TOKEN_BYTES * self.config.count("vocab_size")? as u64)
    }

    /// Builds the model's GGUF metadata, from every file but the weights.
    pub fn metadata(&self, name: &str) -> Result<Metadata> {
        let mut metadata = self.architecture.clone();
        metadata.set("general.type", "model");
        metadata.set("general.name", name);
        if let Some(pooling) = pooling::read(self.folder)? {
            metadata.set(
                format!("{}.pooling_type", self.family.architecture),
                pooling,
            );
        }
        sampling::describe(self.folder, &mut metadata)?;
        tokenizer::describe(self.folder, &self.config, &mut metadata)?;
        Ok(metadata)
    }

    /// Writes `output`, and beside it the projector if there is one, whose path it returns. Each
    /// file appears whole or not at all.
    pub fn write(
        &self,
        mut metadata: Metadata,
        recipe: Recipe,
        output: &Path,
        progress: &dyn Progress,
    ) -> Result<Option<PathBuf>> {
        let shards = SafetensorsFiles::open(self.folder)?;
        let is_text = |name: &str| !self.family.towers.iter().any(|tower| tower.has(name));
        let mut jobs = mapping::jobs(&self.family.network(), &self.config, &shards, is_text)?;
        for (name, divisors) in self.rope.iter().flat_map(|rope| &rope.divisors) {
            let info = mapping::info((*name).into(), &[divisors.len()]);
            jobs.push((info, TranscodeJob::of_floats(name, divisors)));
        }
        let (mut tensors, jobs): (Vec<_>, Vec<_>) = jobs.into_iter().unzip();
        let notices = recipe.apply(&mut metadata, &mut tensors);
        let projector = self.projector(&shards, metadata.get("general.name")?, progress)?;
        let model = PlannedFile {
            metadata,
            tensors,
            jobs,
        };

        let path = projectors::path_for(output);
        if projector.is_some() {
            gguf::check_output(&path)?;
        }
        let bytes = model.bytes() + projector.as_ref().map_or(0, PlannedFile::bytes);
        files::require_space(files::folder_of(output), bytes)?;
        notices.iter().for_each(|notice| progress.notice(notice));
        model.write(
            output,
            &format!("converting to {}", recipe.name()),
            progress,
        )?;
        if let Some(projector) = projector {
            projector.write(&path, "converting the projector", progress)?;
            return Ok(Some(path));
        } else if path.exists() {
            let path = path.display();
            progress.notice(&format!(
                "{path} is not this model's, but will be taken for it; delete or rename it"
            ));
        }
        Ok(None)
    }

    /// The text model is of use alone, so towers that do not convert cost only a notice.
    fn projector<'s>(
        &self,
        shards: &'s SafetensorsFiles,
        name: Option<&str>,
        progress: &dyn Progress,
    ) -> Result<Option<PlannedFile<'s>>> {
        let plan = |projector: Projector| projector.plan(self.folder, shards, name);
        match Projector::new(self.family, &self.config).and_then(|it| it.map(plan).transpose()) {
            Err(error @ (Error::Unsupported(_) | Error::Corrupt(_))) => {
                progress.notice(&format!("the model will take only text: {error}"));
                Ok(None)
            }
            outcome => outcome,
        }
    }
}

/// A GGUF that is ready to be written. Each tensor has the job of the same index.
struct PlannedFile<'a> {
    metadata: Metadata,
    tensors: Vec<TensorInfo>,
    jobs: Vec<TranscodeJob<'a>>,
}

impl PlannedFile<'_> {
    fn bytes(&self) -> u64 {
        bytes_of(&self.tensors) + self.metadata.encode().len() as u64
    }

    fn write(&self, path: &Path, label: &str, progress: &dyn Progress) -> Result<()> {
        let total = self.jobs.iter().map(TranscodeJob::source_bytes).sum();
        progress.during(label, total, || {
            gguf::write(path, &self.metadata, &self.tensors, |index, sink| {
                self.jobs[index].run(&self.tensors[index], sink, progress)
            })
        })
    }
}

fn bytes_of(tensors: &[TensorInfo]) -> u64 {
    tensors.iter().map(|tensor| tensor.bytes() as u64).sum()
}
