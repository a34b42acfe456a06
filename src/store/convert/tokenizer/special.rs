//! Finds the special tokens: BOS, the end-of-generation tokens, unknown, padding, and those that are
//! never sampled.

use std::path::Path;

use kiln_base::Result;
use kiln_formats::gguf::Metadata;
use serde::Deserialize;

use super::vocabulary::GgufVocab;
use crate::convert::checkpoint::{GENERATION_CONFIG, SPECIAL_TOKENS};
use crate::convert::config::Config;

#[derive(Deserialize)]
#[serde(untagged)]
pub enum TokenSpelling {
    Text(String),
    Object { content: String },
}

impl TokenSpelling {
    pub fn text(self) -> String {
        let (Self::Text(text) | Self::Object { content: text }) = self;
        text
    }
}

/// One token id or several. They are signed because some files write -1 for none.
#[derive(Deserialize)]
#[serde(untagged)]
enum TokenIds {
    One(i64),
    Many(Vec<i64>),
}

pub fn describe(
    folder: &Path,
    vocabulary: &GgufVocab,
    settings: &Config,
    config: &Config,
    metadata: &mut Metadata,
) -> Result<()> {
    let token_map = Config::read_optional(&folder.join(SPECIAL_TOKENS))?;
    let generation = Config::read_optional(&folder.join(GENERATION_CONFIG))?;
    // What the post-processor adds to a text comes first: Qwen3-Embedding ends a text with a
    // different token from the one that ends a reply.
    let added = [
        metadata.get::<u32>("tokenizer.ggml.bos_token_id")?,
        metadata.get("tokenizer.ggml.eos_token_id")?,
    ];
    // Four files may each give a role to a token, and they often disagree. The candidates are
    // listed with the most reliable source first.
    let candidates = |role: &str| -> Result<Vec<u32>> {
        let added = match role {
            "bos" => added[0],
            "eos" => added[1],
            _ => None,
        };
        let mut ids = Vec::from_iter(added.map(i64::from));
        for file in [settings, &token_map] {
            if let Some(text) = file.get(&format!("{role}_token"))?.map(TokenSpelling::text) {
                ids.extend(vocabulary.id(&text).map(|id| id as i64));
                break;
            }
        }
        for file in [&generation, config] {
            match file.get(&format!("{role}_token_id"))? {
                Some(TokenIds::One(id)) => ids.push(id),
                Some(TokenIds::Many(more)) => ids.extend(more),
                None => continue,
            }
            break;
        }
        let mut unseen = vec![true; vocabulary.len()];
        let fresh = |&id: &u32| unseen.get_mut(id as usize).is_some_and(std::mem::take);
        Ok(ids
            .into_iter()
            .flat_map(u32::try_from)
            .filter(fresh)
            .collect())
    };

    // Generation stops at any of GGUF's three end tokens.
    let roles: [(&str, &[&str]); 4] = [
        ("bos", &["bos"]),
        ("eos", &["eos", "eot", "eom"]),
        ("unk", &["unknown"]),
        ("pad", &["padding"]),
    ];
    for (role, keys) in roles {
        for (key, id) in keys.iter().zip(candidates(role)?) {
            metadata.set(format!("tokenizer.ggml.{key}_token_id"), id);
        }
    }
    // Ollama's key is an array, so it can hold every end token.
    if let ends @ [_, _, ..] = &candidates("eos")?[..] {
        let ends: Vec<_> = ends.iter().map(|id| id.cast_signed()).collect();
        metadata.set("tokenizer.ggml.eos_token_ids", &ends[..]);
    }
    if let Some(mut ids) = generation.get::<Vec<i32>>("suppress_tokens")? {
        // The model never gives a token that it has no row for.
        ids.retain(|id| (0..vocabulary.len() as i32).contains(id));
        metadata.set("tokenizer.ggml.suppress_tokens", &ids[..]);
    }
    Ok(())
}
