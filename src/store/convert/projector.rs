//! Plans the projector's file, llama.cpp's `mmproj`, which holds all of a checkpoint's towers.

use std::path::Path;

use kiln_base::{Error, Result};
use kiln_formats::gguf::{Metadata, StringArray, TensorInfo};

use super::checkpoint::{IMAGE_PROCESSOR, PROCESSOR, SafetensorsFiles};
use super::config::Config;
use super::families::{Family, Tower};
use super::transcode::TranscodeJob;
use super::{PlannedFile, mapping};
use crate::quantize::Recipe;

pub const ARCHITECTURE: &str = "clip";

/// The whole model's settings that a tower's tables use, and their names there.
const INHERITED: [(&str, &str); 6] = [
    ("hidden_size", "text_hidden_size"),
    ("scale_factor", "scale_factor"),
    ("mm_tokens_per_image", "mm_tokens_per_image"),
    ("spatial_merge_size", "merge_size"),
    ("projector_hidden_act", "projector_hidden_act"),
    ("vision_feature_layer", "vision_feature_layer"),
];

/// The towers that a checkpoint has, each with its settings.
pub struct Projector(Vec<(&'static Tower, Config)>);

impl Projector {
    /// Returns `None` for a text model.
    pub fn new(family: &Family, config: &Config) -> Result<Option<Self>> {
        let mut towers = Vec::new();
        for &tower in family.towers {
            let Some(mut settings) = config.section(tower.section)? else {
                continue;
            };
            for (outer, inner) in INHERITED {
                if let Some(value) = config.get(outer)? {
                    settings.set(inner, value);
                }
            }
            tower.network.complete(&mut settings)?;
            towers.push((tower, settings));
        }
        Ok((!towers.is_empty()).then_some(Self(towers)))
    }

    /// The weights that `config.json` implies, without the biases.
    #[cfg(feature = "hub")]
    pub fn weights(&self) -> Result<Vec<TensorInfo>> {
        let mut weights = Vec::new();
        for (tower, settings) in &self.0 {
            let modules = mapping::modules(&tower.network, settings)?;
            weights.extend(modules.iter().map(mapping::ExpectedModule::weight));
        }
        Ok(weights)
    }

    pub fn plan<'a>(
        &self,
        folder: &Path,
        shards: &'a SafetensorsFiles,
        model: &PlannedFile<'a>,
    ) -> Result<PlannedFile<'a>> {
        let name = model.metadata.get::<&str>("general.name")?;
        let mut metadata = Metadata::default();
        metadata.set("general.architecture", ARCHITECTURE);
        metadata.set("general.type", "mmproj");
        metadata.set("general.name", name.unwrap_or_default());
        // This only names the file's type. The tables have chosen each tensor's format.
        Recipe::from_name("F16")?.apply(&mut metadata, &mut []);
        let mut jobs = Vec::new();
        for (tower, settings) in &self.0 {
            tower.network.describe(settings, &mut metadata)?;
            if let Some(describe) = tower.preprocessing {
                describe(&image_processor(folder)?, &mut metadata)?;
            }
            let is_own = |name: &str| tower.has(name);
            jobs.extend(mapping::jobs(&tower.network, settings, shards, is_own)?);
            for (token, name) in tower.copied_tokens {
                jobs.push(token_embedding(model, token, name)?);
            }
        }
        let (tensors, jobs) = jobs.into_iter().unzip();
        Ok(PlannedFile {
            metadata,
            tensors,
            jobs,
        })
    }
}

/// Plans a tensor `name` with a copy of the text model's embedding of `token`.
fn token_embedding<'a>(
    model: &PlannedFile<'a>,
    token: &str,
    name: &str,
) -> Result<(TensorInfo, TranscodeJob<'a>)> {
    let tokens: &StringArray = model.metadata.require("tokenizer.ggml.tokens")?;
    let id = tokens.iter().position(|text| text == token.as_bytes());
    let mut jobs = model.tensors.iter().zip(&model.jobs);
    let embeddings = jobs.find(|(tensor, _)| tensor.name == "token_embd.weight");
    let Some((id, (tensor, job))) = id.zip(embeddings) else {
        return Err(Error::Corrupt(format!(
            "the checkpoint's tokenizer lacks `{token}`"
        )));
    };
    let shape = [tensor.dims[0]];
    let job = TranscodeJob {
        sources: vec![job.sources[0].piece(id, &shape)],
        ..*job
    };
    Ok((mapping::info(name.into(), &shape), job))
}

/// Reads the image processor's settings, which transformers now saves inside the processor's.
fn image_processor(folder: &Path) -> Result<Config> {
    let path = folder.join(IMAGE_PROCESSOR);
    match Config::read_optional(&folder.join(PROCESSOR))?.section("image_processor")? {
        Some(settings) => Ok(settings),
        None if path.exists() => Config::read(&path),
        None => Err(Error::Unsupported(format!(
            "the checkpoint lacks {IMAGE_PROCESSOR}; add it from the model's repository"
        ))),
    }
}
