//! What can be said about a model without loading it.

use std::path::Path;
use std::time::SystemTime;

use chrono::{DateTime, Utc};
use kiln_base::Result;
use kiln_base::media::MediaKind;
use kiln_engine::Engine;
use kiln_engine::models::{self, Output};
use kiln_engine::plan::{self, Plan};
use kiln_formats::gguf::{Gguf, Metadata, Tensor, TensorInfo};
use kiln_store::quantize::Recipe;
use kiln_text::ChatTemplate;
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use super::{CatalogEntry, ModelLoader, ServedModel};

pub struct ModelCard {
    pub architecture: String,
    pub parameters: usize,
    pub bytes: usize,
    /// The name of the quantisation, such as `Q4_K_M`.
    pub quantisation: &'static str,
    pub trained_context: usize,
    pub modified: DateTime<Utc>,
    file_modified: DateTime<Utc>,
    /// A named model's id. For any other it is the SHA-256 of the header alone, because hashing the
    /// weights would take seconds.
    pub digest: String,
    pub served: ServedModel,
    pub tensors: Vec<TensorInfo>,
    /// The metadata, without the vocabulary.
    pub keys: Map<String, Value>,
    output: Option<Output>,
}

impl ModelCard {
    pub fn read(entry: &CatalogEntry, loader: &dyn ModelLoader) -> Result<Self> {
        let path = &entry.path;
        if plan::is_plan(path) {
            let model = Plan::open(path)?.model;
            let served = loader.describe(entry, &model.metadata)?;
            return Ok(Self::new(path, &model.metadata, &model.gguf, served));
        }
        let gguf = Gguf::open(path)?;
        Ok(Self::new(
            path,
            &gguf.metadata,
            &gguf,
            loader.describe(entry, &gguf.metadata)?,
        ))
    }

    fn new(path: &Path, metadata: &Metadata, gguf: &Gguf, served: ServedModel) -> Self {
        let (tensors, mut digest) = (gguf.tensors(), Sha256::new());
        gguf.headers().for_each(|header| digest.update(header));
        let recipe = metadata
            .require("general.file_type")
            .ok()
            .and_then(Recipe::from_file_type);
        let largest = tensors.iter().max_by_key(|tensor| tensor.bytes());
        let (record, infos) = (
            served.files.record.as_ref(),
            Vec::from_iter(tensors.iter().map(Tensor::info)),
        );
        let is_brief = |(key, value): &(&str, &kiln_formats::gguf::MetadataValue)| {
            value.array_len().is_none() && !key.starts_with("tokenizer.chat_template")
        };
        Self {
            architecture: models::architecture(metadata).unwrap_or_default().into(),
            parameters: tensors
                .iter()
                .map(|it| it.shape().iter().product::<usize>())
                .sum(),
            bytes: tensors.iter().map(Tensor::bytes).sum(),
            quantisation: (recipe.map(|it| it.name()))
                .or(largest.map(|it| it.format.name))
                .unwrap_or_default(),
            trained_context: models::trained_context(metadata).unwrap_or_default(),
            modified: record.map_or_else(|| modified(path), |it| it.modified.into()),
            file_modified: modified(path),
            digest: record.map_or_else(|| format!("{:x}", digest.finalize()), |it| it.id.clone()),
            keys: metadata
                .iter()
                .filter(is_brief)
                .map(|(key, value)| (key.into(), value.to_json()))
                .collect(),
            output: Output::of(metadata, &infos).ok(),
            tensors: infos,
            served,
        }
    }

    /// The context that the model has if it is loaded, and else the one that it would get.
    pub fn context(&self, loaded: Option<&Engine>) -> usize {
        loaded.map_or(self.served.context, |engine| engine.info().context)
    }

    pub(super) fn is_current(&self, path: &Path) -> bool {
        self.file_modified == modified(path)
    }

    /// What it reads besides text.
    pub fn media(&self, loaded: Option<&Engine>) -> Vec<MediaKind> {
        let reads = |kind: &MediaKind| match loaded {
            Some(engine) => engine.tower(*kind).is_ok(),
            None => self.output == Some(Output::Logits) && self.served.media.contains(kind),
        };
        let kinds = [MediaKind::Image, MediaKind::Audio];
        kinds.into_iter().filter(reads).collect()
    }

    /// The capabilities under Ollama's names. A loaded engine may have more than its file shows.
    pub fn capabilities(&self, loaded: Option<&Engine>) -> Vec<&'static str> {
        let generates = self.output == Some(Output::Logits);
        let template = self.served.template.as_ref();
        let embeds_too = generates && loaded.is_some_and(|it| it.info().pooling.is_some());
        let fills_in = loaded.is_some_and(|it| it.tokenizer().supports_infill())
            || template.is_some_and(ChatTemplate::has_suffix);
        let media = self.media(loaded);
        let all = [
            ("completion", generates),
            ("vision", media.contains(&MediaKind::Image)),
            ("audio", media.contains(&MediaKind::Audio)),
            ("tools", generates && template.is_some()),
            ("thinking", template.is_some_and(ChatTemplate::can_reason)),
            (
                "insert",
                fills_in || self.keys.contains_key("tokenizer.ggml.fim_pre_token_id"),
            ),
            (
                "embedding",
                embeds_too || self.output == Some(Output::Embeddings),
            ),
            ("rerank", self.output == Some(Output::Scores)),
        ];
        all.into_iter()
            .filter_map(|(name, has)| has.then_some(name))
            .collect()
    }
}

fn modified(path: &Path) -> DateTime<Utc> {
    let time = path.metadata().and_then(|file| file.modified());
    time.unwrap_or(SystemTime::UNIX_EPOCH).into()
}
