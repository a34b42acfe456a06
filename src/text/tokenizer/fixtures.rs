//! Small vocabularies for tests and fuzzing, from `scripts/make_vocabularies.py`.

use std::sync::LazyLock;

use kiln_formats::gguf::{Metadata, MetadataValue, StringArray};
use serde_json::{Value as Json, from_value};

use super::{EncodeOptions, StreamDecoder, Tokenizer};

pub const KINDS: [&str; 5] = ["gpt2", "gemma4", "llama", "bert", "t5"];
pub const CONTROL: i32 = 3;
pub const ADDED: i32 = 4;

pub static FIXTURE: LazyLock<Json> = LazyLock::new(|| {
    serde_json::from_str(include_str!("../../../tests/data/text/vocabularies.json")).unwrap()
});

pub fn read<T: serde::de::DeserializeOwned>(json: &Json) -> T {
    from_value(json.clone()).unwrap()
}

pub fn metadata(kind: &str) -> Metadata {
    let mut metadata = Metadata::default();
    for (key, json) in FIXTURE[kind]["metadata"].as_object().unwrap() {
        let value: MetadataValue = match (key.as_str(), json) {
            ("tokens" | "merges", _) => StringArray::from_iter(read::<Vec<String>>(json)).into(),
            ("scores", _) => read::<Vec<f32>>(json)[..].into(),
            ("token_type", _) => read::<Vec<i32>>(json)[..].into(),
            ("precompiled_charsmap", _) => read::<Vec<u8>>(json)[..].into(),
            (_, Json::String(text)) => text.as_str().into(),
            (_, Json::Bool(flag)) => (*flag).into(),
            _ => read::<u32>(json).into(),
        };
        metadata.set(format!("tokenizer.ggml.{key}"), value);
    }
    metadata
}

pub fn push_text(metadata: &mut Metadata, key: &str, text: &[u8]) {
    let mut texts = metadata.require::<&StringArray>(key).unwrap().clone();
    texts.push(text);
    metadata.set(key, texts);
}

pub fn add_token(metadata: &mut Metadata, text: impl AsRef<[u8]>, kind: i32) -> u32 {
    push_text(metadata, "tokenizer.ggml.tokens", text.as_ref());
    let mut kinds: Vec<i32> = metadata.require("tokenizer.ggml.token_type").unwrap();
    kinds.push(kind);
    metadata.set("tokenizer.ggml.token_type", &kinds[..]);
    if let Some(mut scores) = metadata.get::<Vec<f32>>("tokenizer.ggml.scores").unwrap() {
        scores.push(0.0);
        metadata.set("tokenizer.ggml.scores", &scores[..]);
    }
    kinds.len() as u32 - 1
}

pub fn load(metadata: &Metadata) -> Tokenizer {
    Tokenizer::new(metadata, None).unwrap()
}

/// A byte-level vocabulary with these further control tokens.
pub fn with_control(spellings: &[&str]) -> Tokenizer {
    with_tokens(spellings, CONTROL)
}

/// A byte-level vocabulary with these further added tokens, which are text.
pub fn with_added(spellings: &[&str]) -> Tokenizer {
    with_tokens(spellings, ADDED)
}

fn with_tokens(spellings: &[&str], kind: i32) -> Tokenizer {
    let mut metadata = metadata("gpt2");
    for spelling in spellings {
        add_token(&mut metadata, spelling, kind);
    }
    load(&metadata)
}

pub fn plain(tokenizer: &Tokenizer, text: impl AsRef<[u8]>) -> Vec<u32> {
    tokenizer
        .encode(text.as_ref(), EncodeOptions::default())
        .unwrap()
}

pub fn parsed(tokenizer: &Tokenizer, text: &str) -> Vec<u32> {
    let options = EncodeOptions {
        add_special: false,
        parse_special: true,
    };
    tokenizer.encode(text.as_bytes(), options).unwrap()
}

pub fn decode(tokenizer: &Tokenizer, ids: &[u32]) -> String {
    let mut decoder = StreamDecoder::default();
    ids.iter()
        .map(|&id| decoder.push(tokenizer, id))
        .collect::<String>()
        + &decoder.finish()
}
