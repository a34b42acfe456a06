//! BERT's WordPiece, from `tokenizer.json` or from `vocab.txt`.

use std::collections::HashMap;
use std::path::Path;

use kiln_base::Result;
use kiln_formats::gguf::Metadata;
use serde_json::json;

use super::special::TokenSpelling;
use super::vocabulary::{GgufVocab, MAX_TOKENS};
use super::{AddedToken, TokenizerJson, TokenizerModelJson, Vocab, unsupported};
use crate::convert::checkpoint::WORDPIECE;
use crate::convert::config::Config;
use crate::convert::text_file;

/// For each special token: the setting that names it, its usual spelling, and its roles in GGUF.
/// The misspelling `seperator` is the format's.
const SPECIAL_TOKENS: [(&str, &str, &[&str]); 5] = [
    ("cls_token", "[CLS]", &["bos"]),
    ("sep_token", "[SEP]", &["eos", "seperator"]),
    ("unk_token", "[UNK]", &["unknown"]),
    ("pad_token", "[PAD]", &["padding"]),
    ("mask_token", "[MASK]", &["mask"]),
];

/// Reads `vocab.txt` as the `tokenizer.json` that means the same.
pub(super) fn read(folder: &Path, settings: &Config) -> Result<TokenizerJson> {
    let lines = text_file::read(&folder.join(WORDPIECE))?;
    let words = lines.lines().take(MAX_TOKENS + 1).map(String::from);
    let ids: HashMap<_, _> = words.zip(0..).collect();
    let mut added_tokens = Vec::new();
    for (setting, usual, _) in SPECIAL_TOKENS {
        let content = marker(settings, setting, usual)?;
        added_tokens.extend(ids.get(&content).map(|&id| AddedToken {
            id,
            content,
            special: true,
        }));
    }
    Ok(TokenizerJson {
        model: TokenizerModelJson {
            vocab: Vocab::Ids(ids),
            continuing_subword_prefix: Some("##".into()),
            ..TokenizerModelJson::default()
        },
        added_tokens,
        normalizer: json!({"type": "BertNormalizer", "lowercase": true}),
        pre_tokenizer: json!({"type": "BertPreTokenizer"}),
        ..TokenizerJson::default()
    })
}

pub(super) fn describe(
    tokenizer: &TokenizerJson,
    vocabulary: &mut GgufVocab,
    settings: &Config,
    metadata: &mut Metadata,
) -> Result<()> {
    let normalizer = &tokenizer.normalizer;
    if normalizer["type"] != "BertNormalizer"
        || tokenizer.pre_tokenizer["type"] != "BertPreTokenizer"
    {
        return Err(unsupported("is WordPiece without BERT's rules"));
    }
    metadata.set("tokenizer.ggml.model", "bert");
    metadata.set("tokenizer.ggml.add_bos_token", true);
    metadata.set("tokenizer.ggml.add_eos_token", true);
    // As in transformers, the settings win over `tokenizer.json`.
    for (key, setting) in [
        ("lowercase", "do_lower_case"),
        ("strip_accents", "strip_accents"),
    ] {
        if let Some(flag) = settings.get(setting)?.or(normalizer[key].as_bool()) {
            metadata.set(format!("tokenizer.ggml.normalizer.{key}"), flag);
        }
    }
    for (setting, usual, roles) in SPECIAL_TOKENS {
        if let Some(id) = vocabulary.id(&marker(settings, setting, usual)?) {
            for role in roles {
                metadata.set(format!("tokenizer.ggml.{role}_token_id"), id as u32);
            }
        }
    }
    // BERT marks the tokens that continue a word, and GGUF those that begin one.
    vocabulary.respell(|word| match word.strip_prefix("##") {
        Some(continuation) if !continuation.is_empty() => continuation.into(),
        _ => format!("▁{word}"),
    });
    Ok(())
}

fn marker(settings: &Config, setting: &str, usual: &str) -> Result<String> {
    Ok(settings
        .get(setting)?
        .map_or(usual.into(), TokenSpelling::text))
}
