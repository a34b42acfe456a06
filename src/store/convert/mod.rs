//! Converts a Hugging Face checkpoint, a folder of safetensors and JSON files, to GGUF.
//!
//! The keys, tensor names and row order are those of llama.cpp's converter, so either engine runs
//! the result. What differs between architectures is a table in [`families`].

#[cfg(test)]
mod case;
mod checkpoint;
mod config;
mod dense;
mod draft_head;
mod experts;
mod families;
#[cfg(test)]
mod family_tests;
#[cfg(test)]
pub mod fixture;
mod fp8;
mod lfs;
mod mapping;
#[cfg(test)]
mod media_tests;
mod mxfp4;
mod ngrams;
mod pooling;
mod projector;
mod quantization;
#[cfg(test)]
mod quantized_tests;
mod rope;
mod sampling;
mod tensor;
#[cfg(test)]
mod tests;
mod text_file;
mod tokenizer;
mod transcode;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use kiln_base::progress::Progress;
use kiln_base::{Error, Result, files};
use kiln_formats::gguf::{self, Metadata, TensorInfo};

use crate::companions::Companion;
use crate::quantize::{Adjustments, Recipe};
use checkpoint::SafetensorsFiles;
use config::Config;
use dense::Dense;
use families::{Family, Positions};
use ngrams::NgramTable;
use projector::Projector;
use quantization::Quantization;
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
        && Converter::new(folder).is_ok_and(|converter| converter.dense_modules().is_ok())
}

/// A checkpoint's architecture and sizes, known to be convertible. Only `config.json` is needed
/// for it, so a checkpoint can be refused before its weights are downloaded.
pub struct Converter<'a> {
    folder: &'a Path,
    family: &'static Family,
    config: Config,
    quantization: Quantization,
    rope: Option<RopeConfig>,
    ngrams: Option<NgramTable>,
    wants_draft_head: bool,
    /// The keys that come from `config.json`.
    architecture: Metadata,
}

impl<'a> Converter<'a> {
    pub fn new(folder: &'a Path) -> Result<Self> {
        let mut config = Config::read(&folder.join(checkpoint::CONFIG))?;
        let quantization = Quantization::read(&config)?;
        let family = Family::of(&config)?;
        // A multimodal checkpoint may tie its embeddings outside the text model's section.
        let is_tied = config.flag("tie_word_embeddings")?;
        config.lift("text_config")?;
        config.set(draft_head::LAYERS, 0.into());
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
            ngrams: NgramTable::read(&config)?,
            config,
            quantization,
            rope,
            wants_draft_head: true,
            architecture,
        })
    }

    /// With `false`, leaves out the layers for multi-token prediction.
    pub fn with_draft_head(mut self, is_wanted: bool) -> Self {
        self.wants_draft_head = is_wanted;
        self
    }

    fn keeps_draft_head(&self) -> bool {
        self.wants_draft_head && self.family.network().has_draft_head()
    }

    /// Estimates the size of the result from `config.json` alone.
    #[cfg(feature = "hub")]
    pub fn estimate(&self, recipe: Recipe) -> Result<u64> {
        /// The typical size of a token's text, its type, and its score or merge.
        const TOKEN_BYTES: u64 = 36;
        let mut config = self.config.clone();
        if self.keeps_draft_head() {
            let layers = draft_head::declared_layers(&config)?;
            config.set(draft_head::LAYERS, layers.into());
        }
        let modules = mapping::modules(&self.family.network(), &config)?;
        let required = modules.iter().filter(|module| !module.optional);
        let mut tensors: Vec<_> = required.map(mapping::ExpectedModule::weight).collect();
        if let Some(table) = &self.ngrams {
            tensors.push(table.estimate(&config)?);
        }
        if let Quantization::Mxfp4 = self.quantization {
            let experts = tensors.iter_mut().filter(|tensor| tensor.dims.len() == 3);
            experts.for_each(|tensor| tensor.format = mxfp4::format());
        }
        choose_formats(recipe, &mut self.architecture.clone(), &mut tensors);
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
        for dense in self.dense_modules()? {
            dense.describe(&mut metadata)?;
        }
        sampling::describe(self.folder, &mut metadata)?;
        tokenizer::describe(self.folder, &self.config, &mut metadata)?;
        Ok(metadata)
    }

    fn dense_modules(&self) -> Result<Vec<Dense>> {
        let width = self.config.count("hidden_size")?;
        Dense::read_all(self.folder, self.family.architecture, width)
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
        let shards = SafetensorsFiles::open(self.folder, self.quantization.clone())?;
        let dense = self.dense_modules()?;
        let dense_files: Vec<_> = dense.iter().map(Dense::open).collect::<Result<_>>()?;
        let mut jobs = self.text_jobs(&shards, &mut metadata, progress)?;
        if let Some(table) = &self.ngrams {
            jobs.push(table.job(&shards, self.family.architecture, &mut metadata)?);
        }
        for (dense, files) in dense.iter().zip(&dense_files) {
            jobs.extend(dense.jobs(files)?);
        }
        for (name, divisors) in self.rope.iter().flat_map(|rope| &rope.divisors) {
            let info = mapping::info((*name).into(), &[divisors.len()]);
            jobs.push((info, TranscodeJob::of_floats(name, divisors)));
        }
        let (mut tensors, jobs): (Vec<_>, Vec<_>) = jobs.into_iter().unzip();
        let notices = choose_formats(recipe, &mut metadata, &mut tensors);
        let model = PlannedFile {
            metadata,
            tensors,
            jobs,
        };
        let projector = self.projector(&shards, &model, progress)?;

        let path = Companion::Projector.path_for(output);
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

    /// Plans the text model's tensors, and adds the keys of its draft head. The model is of use
    /// without the head, so one that does not convert costs only a notice.
    fn text_jobs<'s>(
        &self,
        shards: &'s SafetensorsFiles,
        metadata: &mut Metadata,
        progress: &dyn Progress,
    ) -> Result<Vec<(TensorInfo, TranscodeJob<'s>)>> {
        let network = self.family.network();
        let is_text = |name: &str| {
            !self.family.towers.iter().any(|tower| tower.has(name))
                && !self.ngrams.iter().any(|table| table.has(name))
        };
        let mut fault = None;
        if self.keeps_draft_head() {
            let (mut config, layers) = (self.config.clone(), draft_head::stored_layers(shards));
            config.set(draft_head::LAYERS, layers.into());
            if layers > 0 {
                match mapping::jobs(&network, &config, shards, is_text) {
                    Ok(jobs) => return network.describe(&config, metadata).map(|()| jobs),
                    Err(error) => fault = Some(error.to_string()),
                }
            } else if draft_head::declared_layers(&config)? > 0 {
                fault = Some("config.json declares one, but the checkpoint lacks it".into());
            }
        }
        if self.wants_draft_head
            && !network.has_draft_head()
            && draft_head::stored_layers(shards) > 0
        {
            fault = Some(format!(
                "Kiln does not convert that of {}",
                network.architecture
            ));
        }
        let is_own = |name: &str| is_text(name) && !draft_head::has(name);
        let jobs = mapping::jobs(&network, &self.config, shards, is_own)?;
        if let Some(fault) = fault {
            progress.notice(&format!("the model will have no draft head: {fault}"));
        }
        Ok(jobs)
    }

    /// The text model is of use alone, so towers that do not convert cost only a notice.
    fn projector<'s>(
        &self,
        shards: &'s SafetensorsFiles,
        model: &PlannedFile<'s>,
        progress: &dyn Progress,
    ) -> Result<Option<PlannedFile<'s>>> {
        let towers = self.family.towers.iter();
        let undescribed = towers.filter(|tower| !self.config.has(tower.section));
        let stored = undescribed.filter(|tower| shards.names().any(|name| tower.has(&name)));
        for section in BTreeSet::from_iter(stored.map(|tower| tower.section)) {
            progress.notice(&format!(
                "the tensors of a tower are left out, because config.json lacks its `{section}`"
            ));
        }
        let plan = |projector: Projector| projector.plan(self.folder, shards, model);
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
        progress.during(label, bytes_of(&self.tensors), || {
            gguf::write(path, &self.metadata, &self.tensors, |index, sink| {
                self.jobs[index].run(&self.tensors[index], sink, progress)
            })
        })
    }
}

/// Applies the recipe to all but the MXFP4 tensors, which any other format would only make larger
/// or less exact. Returns notices for the user.
fn choose_formats(
    recipe: Recipe,
    metadata: &mut Metadata,
    tensors: &mut [TensorInfo],
) -> Vec<String> {
    let kept = tensors.iter().filter(|it| it.format == mxfp4::format());
    let adjustments = Adjustments {
        kept: kept.map(|tensor| tensor.name.clone()).collect(),
        ..Adjustments::default()
    };
    let mut notices = recipe.apply_with(&adjustments, metadata, tensors);
    if !adjustments.kept.is_empty() {
        metadata.set("general.file_type", mxfp4::FILE_TYPE);
        notices.push("the experts stay in MXFP4, as the checkpoint has them".into());
    }
    notices
}

fn bytes_of(tensors: &[TensorInfo]) -> u64 {
    tensors.iter().map(|tensor| tensor.bytes() as u64).sum()
}
