//! The `tokenizer.*` keys, from `tokenizer.json` and the files around it.

mod pipeline;
mod special;
mod template;
mod vocabulary;

use std::collections::HashMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::checkpoint::{TOKENIZER, TOKENIZER_CONFIG};
use super::config::Config;
use super::text_file;
use crate::error::{Error, Result, quoted};
use crate::gguf::{Metadata, Texts};
use vocabulary::Vocabulary;

/// The parts of `tokenizer.json` that GGUF keeps.
#[derive(Deserialize)]
struct Tokenizer {
    model: Model,
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
}

#[derive(Deserialize)]
struct Model {
    #[serde(rename = "type")]
    kind: Option<String>,
    vocab: Vocab,
    #[serde(default)]
    merges: Vec<Merge>,
    #[serde(default)]
    byte_fallback: bool,
    #[serde(default)]
    ignore_merges: bool,
    unk_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Vocab {
    Ids(HashMap<String, usize>),
    /// Unigram's list of scores. It must parse, so that it can be refused by name.
    Other(serde::de::IgnoredAny),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair(String, String),
}

impl Merge {
    fn joined_by(&self, separator: &str) -> String {
        match self {
            Self::Joined(text) => text.replacen(' ', separator, 1),
            Self::Pair(left, right) => format!("{left}{separator}{right}"),
        }
    }
}

#[derive(Deserialize)]
struct AddedToken {
    #[serde(default)]
    id: usize,
    content: String,
    #[serde(default)]
    special: bool,
}

pub fn describe(folder: &Path, config: &Config, metadata: &mut Metadata) -> Result<()> {
    let path = folder.join(TOKENIZER);
    if !path.exists() {
        return Err(Error::Unsupported(format!(
            "the checkpoint lacks {TOKENIZER}; \
             save its tokenizer with a current transformers, or use a GGUF of the model"
        )));
    }
    let tokenizer: Tokenizer = text_file::read_json(&path)?;
    let settings = Config::read_optional(&folder.join(TOKENIZER_CONFIG))?;
    let model = &tokenizer.model;
    let kind = model.kind.as_deref().unwrap_or("BPE");
    let ("BPE", Vocab::Ids(ids)) = (kind, &model.vocab) else {
        return Err(unsupported(&format!("is of the kind {}", quoted(kind))));
    };
    let vocabulary = Vocabulary::new(&tokenizer, ids, &settings, config)?;
    vocabulary.describe(metadata);

    // BPE over characters with a fallback to bytes is how tokenizer.json spells SentencePiece.
    if model.byte_fallback && !pipeline::is_byte_level(&tokenizer) {
        metadata.set("tokenizer.ggml.model", "llama");
        metadata.set("tokenizer.ggml.pre", "default");
        metadata.set(
            "tokenizer.ggml.scores",
            &vocabulary.scores(&model.merges)[..],
        );
    } else {
        let merges = model.merges.iter().map(|merge| merge.joined_by(" "));
        metadata.set("tokenizer.ggml.model", "gpt2");
        metadata.set("tokenizer.ggml.pre", pipeline::name(&tokenizer)?);
        metadata.set("tokenizer.ggml.merges", merges.collect::<Texts>());
    }
    pipeline::describe_preparation(&tokenizer, metadata);

    let (bos, eos) = pipeline::adds_bos_and_eos(&tokenizer);
    let flags = [
        ("add_bos_token", "add_bos_token", bos),
        ("add_eos_token", "add_eos_token", eos),
        ("clean_spaces", "clean_up_tokenization_spaces", false),
    ];
    for (key, setting, otherwise) in flags {
        let flag = settings.get(setting)?.unwrap_or(otherwise);
        metadata.set(format!("tokenizer.ggml.{key}"), flag);
    }
    special::describe(folder, &vocabulary, &settings, config, metadata)?;
    template::describe(folder, &settings, metadata)
}

fn unsupported(fault: &str) -> Error {
    Error::Unsupported(format!(
        "the checkpoint's tokenizer {fault}, which Kiln cannot convert; use a GGUF of the model"
    ))
}
