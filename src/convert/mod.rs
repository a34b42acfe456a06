//! Converts a Hugging Face checkpoint, a folder of safetensors and JSON files, to GGUF.
//!
//! The keys, tensor names and row order are those of llama.cpp's converter, so either engine runs
//! the result. What differs between architectures is a table in [`families`].

mod checkpoint;
mod config;
mod families;
#[cfg(test)]
pub mod fixture;
mod mapping;
mod rope;
#[cfg(test)]
mod tests;
mod text_file;
mod tokenizer;
mod transcode;

use std::path::Path;

pub use checkpoint::{CONFIG, DESCRIPTION_FILES, Weights};

use crate::error::Result;
use crate::gguf::{self, Metadata};
use crate::progress::Progress;
use crate::quant::Encoder;
use checkpoint::Shards;
use config::Config;
use families::Family;
use rope::Rope;

/// What `general.quantization_version` has been since ggml's block formats last changed.
const QUANTIZATION_VERSION: u32 = 2;

/// A checkpoint's architecture and sizes, known to be convertible. Only `config.json` is needed
/// for it, so a checkpoint can be refused before its weights are downloaded.
pub struct Converter<'a> {
    folder: &'a Path,
    family: &'static Family,
    config: Config,
    rope: Rope,
}

impl<'a> Converter<'a> {
    pub fn new(folder: &'a Path) -> Result<Self> {
        let mut config = Config::read(&folder.join(CONFIG))?;
        checkpoint::refuse_quantised(&config)?;
        let family = Family::of(&config)?;
        family.complete(&mut config)?;
        let rope = Rope::read(&config)?;
        Ok(Self {
            folder,
            family,
            config,
            rope,
        })
    }

    /// The model's keys, from [`DESCRIPTION_FILES`] alone.
    pub fn metadata(&self, name: &str) -> Result<Metadata> {
        let mut metadata = Metadata::default();
        metadata.set("general.architecture", self.family.architecture);
        metadata.set("general.type", "model");
        metadata.set("general.name", name);
        metadata.set("general.quantization_version", QUANTIZATION_VERSION);
        self.family.describe(&self.config, &mut metadata)?;
        self.rope.describe(self.family.architecture, &mut metadata);
        tokenizer::describe(self.folder, &self.config, &mut metadata)?;
        Ok(metadata)
    }

    /// Writes `output` whole or not at all, with its matrices in `encoder`'s format.
    pub fn write(
        &self,
        mut metadata: Metadata,
        encoder: &'static Encoder,
        output: &Path,
        progress: &dyn Progress,
    ) -> Result<()> {
        metadata.set("general.file_type", encoder.file_type);
        let shards = Shards::open(self.folder)?;
        let mut jobs = mapping::jobs(self.family, &self.config, &shards, encoder)?;
        let divisors = self.rope.divisors(self.config.count("head_dim")?);
        jobs.extend(divisors.as_deref().map(mapping::rope_divisors));

        let tag = encoder.tag();
        let unfit = jobs.iter().filter(|job| job.falls_back_from(encoder));
        if let count @ 1.. = unfit.count() {
            progress.notice(&format!(
                "{count} tensors have rows that are not whole {tag} blocks, and are kept as F16"
            ));
        }
        let infos: Vec<_> = jobs.iter().map(transcode::Job::info).collect();
        let total = jobs.iter().map(|job| job.source.bytes.len() as u64).sum();
        progress.during(&format!("converting to {tag}"), total, || {
            gguf::write(output, &metadata, &infos, |index, sink| {
                jobs[index].run(sink, progress)
            })
        })
    }
}
