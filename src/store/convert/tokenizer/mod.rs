//! Writes the `tokenizer.*` keys, from the tokenizer's settings and from `tokenizer.json` or an
//! older file in its place.

mod pipeline;
mod sentencepiece;
mod special;
mod template;
mod unigram;
mod vocabulary;
mod wordpiece;

use std::collections::HashMap;
use std::path::Path;

use kiln_base::{Error, Result, quoted};
use kiln_formats::gguf::{Metadata, StringArray};
use serde::Deserialize;
use serde_json::Value;

use super::checkpoint::{SENTENCEPIECE, TOKENIZER, TOKENIZER_CONFIG, WORDPIECE};
use super::config::Config;
use super::text_file;
use vocabulary::GgufVocab;

/// The parts of `tokenizer.json` that GGUF keeps.
#[derive(Default, Deserialize)]
struct TokenizerJson {
    model: TokenizerModelJson,
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
}

#[derive(Default, Deserialize)]
struct TokenizerModelJson {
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
    unk_id: Option<usize>,
    continuing_subword_prefix: Option<String>,
    /// The score of each token, which `tokenizer.model` has in place of merges.
    #[serde(skip)]
    scores: Option<Vec<f32>>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Vocab {
    Ids(HashMap<String, usize>),
    /// Unigram's pieces and their scores, in the order of their ids.
    Scored(Vec<(String, f32)>),
    /// Any other kind must parse, so that it can be refused by name.
    Other(serde::de::IgnoredAny),
}

impl Default for Vocab {
    fn default() -> Self {
        Self::Ids(HashMap::new())
    }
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

/// The markers of Gemma 4's reasoning and tool calls, which llama.cpp parses in a reply's text.
const GEMMA4_MARKERS: [&str; 7] = [
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    "<|\"|>",
];

type TokenizerReader = fn(&Path, &Config) -> Result<TokenizerJson>;

/// The files that can hold a vocabulary, best first.
const SOURCES: [(&str, TokenizerReader); 3] = [
    (TOKENIZER, |folder, _| {
        text_file::read_json(&folder.join(TOKENIZER))
    }),
    (SENTENCEPIECE, sentencepiece::read),
    (WORDPIECE, wordpiece::read),
];

pub fn is_in(folder: &Path) -> bool {
    SOURCES.iter().any(|(name, _)| folder.join(name).exists())
}

pub fn describe(folder: &Path, config: &Config, metadata: &mut Metadata) -> Result<()> {
    let Some((_, read)) = SOURCES.iter().find(|(name, _)| folder.join(name).exists()) else {
        return Err(Error::Unsupported(format!(
            "the checkpoint has none of {TOKENIZER}, {SENTENCEPIECE} and {WORDPIECE}; \
             save its tokenizer with a current transformers, or use a GGUF of the model"
        )));
    };
    let settings = Config::read_optional(&folder.join(TOKENIZER_CONFIG))?;
    let mut tokenizer = read(folder, &settings)?;
    unigram::index(&mut tokenizer.model);
    let model = &tokenizer.model;
    // Old files do not name their kind.
    let kind = match (&model.kind, model.continuing_subword_prefix.as_deref()) {
        (Some(kind), _) => kind,
        (None, Some("##")) => "WordPiece",
        (None, _) => "BPE",
    };
    let ("BPE" | "Unigram" | "WordPiece", Vocab::Ids(ids)) = (kind, &model.vocab) else {
        return Err(unsupported(&format!("is of the kind {}", quoted(kind))));
    };
    let mut vocabulary = GgufVocab::new(&tokenizer, ids, &settings, config)?;
    if kind == "WordPiece" {
        wordpiece::describe(&tokenizer, &mut vocabulary, &settings, metadata)?;
    } else {
        match kind {
            "Unigram" => unigram::describe(&tokenizer, &vocabulary, metadata)?,
            _ => describe_bpe(&tokenizer, &vocabulary, metadata)?,
        }
        describe_framing(&tokenizer, &vocabulary, &settings, metadata)?;
        special::describe(folder, &vocabulary, &settings, config, metadata)?;
    }
    if metadata.get("general.architecture")? == Some("bert") {
        describe_pairs(kind, config, metadata)?;
    }
    let is_gemma4 = matches!(
        metadata.get("general.architecture")?,
        Some("gemma4" | "gemma4-assistant")
    );
    if is_gemma4 && model.byte_fallback && !model.merges.is_empty() {
        // Gemma 4's GGUFs rank the pairs by their merges, and not by the scores of their tokens.
        let merges = model.merges.iter().map(|merge| merge.joined_by(" "));
        metadata.set("tokenizer.ggml.model", "gemma4");
        metadata.set("tokenizer.ggml.merges", merges.collect::<StringArray>());
        metadata.retain(|key| key != "tokenizer.ggml.pre");
        vocabulary.keep_visible(&GEMMA4_MARKERS);
    }
    vocabulary.describe(metadata);
    template::describe(folder, &settings, metadata)
}

fn describe_bpe(
    tokenizer: &TokenizerJson,
    vocabulary: &GgufVocab,
    metadata: &mut Metadata,
) -> Result<()> {
    let model = &tokenizer.model;
    // BPE over characters with a fallback to bytes is how tokenizer.json spells SentencePiece.
    if model.byte_fallback && !pipeline::is_byte_level(tokenizer) {
        metadata.set("tokenizer.ggml.model", "llama");
        metadata.set("tokenizer.ggml.pre", "default");
        metadata.set("tokenizer.ggml.scores", &vocabulary.scores(model)[..]);
    } else {
        let merges = model.merges.iter().map(|merge| merge.joined_by(" "));
        metadata.set("tokenizer.ggml.model", "gpt2");
        metadata.set("tokenizer.ggml.pre", pipeline::name(tokenizer)?);
        metadata.set("tokenizer.ggml.merges", merges.collect::<StringArray>());
    }
    Ok(())
}

/// Sets the keys for what happens to a text before it is split and after.
fn describe_framing(
    tokenizer: &TokenizerJson,
    vocabulary: &GgufVocab,
    settings: &Config,
    metadata: &mut Metadata,
) -> Result<()> {
    pipeline::describe_preparation(tokenizer, metadata);

    let [bos, eos] = pipeline::bos_and_eos(tokenizer);
    for (role, text) in [("bos", bos), ("eos", eos)] {
        if let Some(id) = text.and_then(|text| vocabulary.id(text)) {
            metadata.set(format!("tokenizer.ggml.{role}_token_id"), id as u32);
        }
    }
    let flags = [
        ("add_bos_token", "add_bos_token", bos.is_some()),
        ("add_eos_token", "add_eos_token", eos.is_some()),
        ("clean_spaces", "clean_up_tokenization_spaces", false),
    ];
    for (key, setting, otherwise) in flags {
        let flag = settings.get(setting)?.unwrap_or(otherwise);
        metadata.set(format!("tokenizer.ggml.{key}"), flag);
    }
    Ok(())
}

/// Sets the keys for how an encoder joins two texts.
fn describe_pairs(kind: &str, config: &Config, metadata: &mut Metadata) -> Result<()> {
    let types = config.count("type_vocab_size")? as u32;
    metadata.set("tokenizer.ggml.token_type_count", types);
    // RoBERTa ends the first text, and then starts the second with the same token.
    let end = metadata.get::<u32>("tokenizer.ggml.eos_token_id")?;
    if let Some(end) = end.filter(|_| kind != "WordPiece") {
        metadata.set("tokenizer.ggml.seperator_token_id", end);
        metadata.set("tokenizer.ggml.add_sep_token", true);
    }
    Ok(())
}

fn unsupported(fault: &str) -> Error {
    Error::Unsupported(format!(
        "the checkpoint's tokenizer {fault}, which Kiln cannot convert; use a GGUF of the model"
    ))
}
