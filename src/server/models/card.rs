//! What can be said about a model without loading it.

use std::path::Path;
use std::time::SystemTime;

use chrono::{DateTime, Utc};
use kiln_base::Result;
use kiln_engine::Engine;
use kiln_engine::models::{self, Output};
use kiln_engine::plan::{self, Plan};
use kiln_formats::gguf::{Gguf, Metadata, Tensor};
use kiln_store::quantize::Recipe;
use kiln_text::ChatTemplate;
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

pub struct ModelCard {
    pub architecture: String,
    pub parameters: usize,
    pub bytes: usize,
    /// The name of the quantisation, such as `Q4_K_M`.
    pub quantisation: &'static str,
    pub trained_context: usize,
    pub modified: DateTime<Utc>,
    /// The SHA-256 of the header alone, because hashing the weights would take seconds.
    pub digest: String,
    pub template: String,
    /// The metadata, without the vocabulary.
    pub keys: Map<String, Value>,
    output: Option<Output>,
    can_reason: bool,
}

impl ModelCard {
    pub fn read(path: &Path) -> Result<Self> {
        if plan::is_plan(path) {
            let model = Plan::open(path)?.model;
            return Ok(Self::new(path, &model.metadata, &model.gguf));
        }
        let gguf = Gguf::open(path)?;
        Ok(Self::new(path, &gguf.metadata, &gguf))
    }

    fn new(path: &Path, metadata: &Metadata, gguf: &Gguf) -> Self {
        let (tensors, mut digest) = (gguf.tensors(), Sha256::new());
        gguf.headers().for_each(|header| digest.update(header));
        let recipe = metadata
            .require("general.file_type")
            .ok()
            .and_then(Recipe::from_file_type);
        let largest = tensors.iter().max_by_key(|tensor| tensor.bytes());
        let template = ChatTemplate::from_metadata(metadata).ok().flatten();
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
            modified: modified(path),
            digest: digest
                .finalize()
                .iter()
                .map(|byte| format!("{byte:02x}"))
                .collect(),
            keys: metadata
                .iter()
                .filter(is_brief)
                .map(|(key, value)| (key.into(), value.to_json()))
                .collect(),
            output: Output::of(metadata, &Vec::from_iter(tensors.iter().map(Tensor::info))).ok(),
            can_reason: template.as_ref().is_some_and(ChatTemplate::can_reason),
            template: template
                .map(|it| it.source().to_owned())
                .unwrap_or_default(),
        }
    }

    pub(super) fn is_current(&self, path: &Path) -> bool {
        self.modified == modified(path)
    }

    /// The capabilities under Ollama's names. A loaded engine takes precedence over the file, since
    /// settings can add a template or embeddings.
    pub fn capabilities(&self, loaded: Option<&Engine>) -> Vec<&'static str> {
        let generates = self.output == Some(Output::Logits);
        let template = loaded.and_then(Engine::template);
        let embeds_too = generates && loaded.is_some_and(|it| it.info().pooling.is_some());
        let fills_in = loaded.is_some_and(|it| it.tokenizer().supports_infill());
        let all = [
            ("completion", generates),
            (
                "tools",
                generates && (template.is_some() || !self.template.is_empty()),
            ),
            (
                "thinking",
                template.map_or(self.can_reason, ChatTemplate::can_reason),
            ),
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
