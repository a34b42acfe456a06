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
mod pooling;
mod rope;
mod sampling;
#[cfg(test)]
mod tests;
mod text_file;
mod tokenizer;
mod transcode;

use std::path::Path;

use kiln_base::progress::Progress;
use kiln_base::{Result, files};
use kiln_formats::gguf::{self, Metadata, TensorInfo};

use crate::quantize::Recipe;
use checkpoint::SafetensorsFiles;
use config::Config;
use families::{Family, Positions};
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
        family.complete(&mut config)?;
        // A model for embeddings has no output matrix, whatever its settings say.
        if pooling::read(folder)?.is_some() || Family::is_headless(&config)? {
            config.set("tie_word_embeddings", true.into());
        }
        let rope = match family.positions {
            Positions::Learned => None,
            Positions::Rotary(scalings) => Some(RopeConfig::read(&config, scalings)?),
        };
        let mut architecture = Metadata::default();
        architecture.set("general.architecture", family.architecture);
        family.describe(&config, &mut architecture)?;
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
        let modules = mapping::modules(self.family, &self.config)?;
        let required = modules.iter().filter(|module| !module.optional);
        let mut tensors: Vec<_> = required.map(mapping::ExpectedModule::weight).collect();
        recipe.apply(&mut self.architecture.clone(), &mut tensors);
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

    /// Writes `output` whole or not at all.
    pub fn write(
        &self,
        mut metadata: Metadata,
        recipe: Recipe,
        output: &Path,
        progress: &dyn Progress,
    ) -> Result<()> {
        let shards = SafetensorsFiles::open(self.folder)?;
        let mut jobs = mapping::jobs(self.family, &self.config, &shards)?;
        for (name, divisors) in self.rope.iter().flat_map(|rope| &rope.divisors) {
            let info = mapping::info((*name).into(), &[divisors.len()]);
            jobs.push((info, TranscodeJob::of_floats(name, divisors)));
        }
        let (mut tensors, jobs): (Vec<_>, Vec<_>) = jobs.into_iter().unzip();
        let notices = recipe.apply(&mut metadata, &mut tensors);
        let bytes = bytes_of(&tensors) + metadata.encode().len() as u64;
        files::require_space(files::folder_of(output), bytes)?;
        notices.iter().for_each(|notice| progress.notice(notice));

        let total = jobs.iter().map(TranscodeJob::source_bytes).sum();
        progress.during(&format!("converting to {}", recipe.name()), total, || {
            gguf::write(output, &metadata, &tensors, |index, sink| {
                jobs[index].run(&tensors[index], sink, progress)
            })
        })
    }
}

fn bytes_of(tensors: &[TensorInfo]) -> u64 {
    tensors.iter().map(|tensor| tensor.bytes() as u64).sum()
}
