//! The tokens, one for each row of the embedding, with their types and scores.

use std::collections::{BTreeMap, HashMap};

use kiln_base::{Error, Result, quoted};
use kiln_formats::gguf::{Metadata, StringArray};

use super::{AddedToken, TokenizerJson, TokenizerModelJson};
use crate::convert::config::Config;

/// This is eight times the largest vocabulary in use.
pub const MAX_TOKENS: usize = 1 << 21;

/// GGUF's token types.
#[derive(Clone, Copy)]
enum GgufTokenType {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

pub struct GgufVocab {
    tokens: Vec<(String, GgufTokenType)>,
    ids: HashMap<String, usize>,
}

impl GgufVocab {
    pub(super) fn new(
        tokenizer: &TokenizerJson,
        ids: &HashMap<String, usize>,
        settings: &Config,
        config: &Config,
    ) -> Result<Self> {
        let len = config.count("vocab_size")?;
        if len > MAX_TOKENS {
            return Err(config.invalid("vocab_size"));
        }
        // Embeddings are often padded to a round size, and every row needs a name of its own.
        let padding = (0..len).map(|id| (format!("[PAD{id}]"), GgufTokenType::Unused));
        let mut tokens: Vec<_> = padding.collect();

        let model = &tokenizer.model;
        for (text, &id) in ids {
            let token = tokens.get_mut(id).ok_or_else(|| {
                let text = quoted(text);
                Error::Corrupt(format!(
                    "the token {text} has the id {id}, and the model has {len}"
                ))
            })?;
            let byte = model.byte_fallback && is_byte(text);
            *token = (
                text.clone(),
                if byte {
                    GgufTokenType::Byte
                } else {
                    GgufTokenType::Normal
                },
            );
        }

        let more: BTreeMap<usize, AddedToken> =
            settings.get("added_tokens_decoder")?.unwrap_or_default();
        let added = tokenizer
            .added_tokens
            .iter()
            .map(|token| (&token.id, token));
        for (&id, token) in added.chain(&more) {
            let content = &token.content;
            let is_sentencepiece = model.byte_fallback || model.scores.is_some();
            let kind = if is_sentencepiece && model.unk_token.as_ref() == Some(content) {
                GgufTokenType::Unknown
            } else if token.special || looks_like_control(content) {
                GgufTokenType::Control
            } else if model.byte_fallback && content.starts_with('▁') {
                // These are Gemma's runs of spaces, which the merges reach, and which must print as
                // spaces.
                GgufTokenType::Normal
            } else {
                GgufTokenType::UserDefined
            };
            // Fine-tunes add a padding token without a row for it. The model never sees that one.
            if let Some(token) = tokens.get_mut(id) {
                *token = (content.clone(), kind);
            }
        }
        let ids = tokens
            .iter()
            .map(|(text, _)| text.clone())
            .zip(0..)
            .collect();
        Ok(Self { tokens, ids })
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    pub fn id(&self, text: &str) -> Option<usize> {
        self.ids.get(text).copied()
    }

    /// Rewrites the ordinary tokens. [`Self::id`] still takes their old spellings.
    pub fn respell(&mut self, respell: impl Fn(&str) -> String) {
        for (text, kind) in &mut self.tokens {
            if let GgufTokenType::Normal = kind {
                *text = respell(text);
            }
        }
    }

    /// Makes these tokens print as their text, which control tokens do not.
    pub fn keep_visible(&mut self, texts: &[&str]) {
        for &id in texts.iter().filter_map(|text| self.ids.get(*text)) {
            self.tokens[id].1 = GgufTokenType::UserDefined;
        }
    }

    pub fn describe(&self, metadata: &mut Metadata) {
        let texts: StringArray = self.tokens.iter().map(|(text, _)| text).collect();
        let kinds: Vec<_> = self.tokens.iter().map(|&(_, kind)| kind as i32).collect();
        metadata.set("tokenizer.ggml.tokens", texts);
        metadata.set("tokenizer.ggml.token_type", &kinds[..]);
    }

    /// Returns a score for each token. SentencePiece joins the pair that makes the best-scoring
    /// token, so scoring each token by the first merge that makes it keeps the order of the merges.
    pub(super) fn scores(&self, model: &TokenizerModelJson) -> Vec<f32> {
        if let Some(mut scores) = model.scores.clone() {
            scores.resize(self.len(), 0.0);
            return scores;
        }
        let merges = &model.merges;
        let mut scores = vec![-(merges.len() as f32); self.len()];
        for (rank, merge) in merges.iter().enumerate().rev() {
            if let Some(id) = self.id(&merge.joined_by("")) {
                scores[id] = -(rank as f32);
            }
        }
        scores
    }
}

fn is_byte(text: &str) -> bool {
    matches!(text.as_bytes(), [b'<', b'0', b'x', high, low, b'>']
        if high.is_ascii_hexdigit() && low.is_ascii_hexdigit())
}

/// Some checkpoints do not mark their turn markers as special, so this goes by spelling, as
/// llama.cpp's converter does.
fn looks_like_control(text: &str) -> bool {
    let mut brackets = [("<|", "|>"), ("<｜", "｜>")].into_iter();
    brackets.any(|(open, close)| text.starts_with(open) && text.ends_with(close))
}
