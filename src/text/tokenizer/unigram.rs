//! SentencePiece's unigram model, which GGUF calls `t5`: the cut whose scores add up highest.

use tokenizers::models::unigram;

use super::charsmap::Charsmap;
use super::vocabulary::Vocabulary;
use super::{Model, SPACE, damaged, encode_word};
use crate::error::Result;
use crate::gguf::Metadata;

/// The crate's trie recurses once for each byte of a token.
const MAX_TOKEN_BYTES: usize = 512;

pub struct Unigram {
    charsmap: Charsmap,
    space_prefix: bool,
    squeeze_spaces: bool,
    model: unigram::Unigram,
}

impl Unigram {
    pub fn new(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<Self> {
        // The crate numbers tokens by position, so one that text must not reach keeps its place
        // as a plain space, which normalised text never holds.
        let scored = vocabulary.iter().zip(vocabulary.scores(metadata)?);
        let pieces = scored.map(|(token, score)| match token.as_word() {
            Some(word) if word.len() <= MAX_TOKEN_BYTES => (word.to_owned(), score.into()),
            _ => (" ".to_owned(), 0.0),
        });
        let unknown = vocabulary.unk.ok_or_else(|| damaged("no unknown token"))?;
        let model = unigram::Unigram::from(pieces.collect(), Some(unknown as usize), false);
        let flag = |key| metadata.get(key).map(Option::unwrap_or_default);
        Ok(Self {
            charsmap: Charsmap::read(metadata)?,
            space_prefix: flag("tokenizer.ggml.add_space_prefix")?,
            squeeze_spaces: flag("tokenizer.ggml.remove_extra_whitespaces")?,
            model: model.map_err(damaged)?,
        })
    }
}

impl Model for Unigram {
    fn encode(&self, text: &[u8], ids: &mut Vec<u32>) -> Result<()> {
        let text = self.charsmap.apply(&String::from_utf8_lossy(text));
        let mut words: Vec<_> = text.split(' ').collect();
        if self.squeeze_spaces {
            words.retain(|word| !word.is_empty());
        }
        let mut text = words.join(SPACE);
        if self.space_prefix && !text.is_empty() {
            text.insert_str(0, SPACE);
        }
        encode_word(&self.model, &text, ids)
    }
}
