//! SentencePiece's unigram model, which GGUF calls `t5`: it picks the segmentation with the highest
//! total score.
//!
//! The `tokenizers` crate has this too, but takes over a second to build its trie of 250,000
//! tokens.

use std::collections::HashMap;

use kiln_base::Result;
use kiln_formats::gguf::Metadata;

use super::charsmap::Charsmap;
use super::vocabulary::Vocabulary;
use super::{SPACE, TokenizerModel, damaged};

/// This bounds the lookups at each character.
const MAX_TOKEN_BYTES: usize = 512;
/// SentencePiece scores an unknown character this far below the worst token.
const UNKNOWN_PENALTY: f64 = 10.0;

pub struct Unigram {
    charsmap: Charsmap,
    space_prefix: bool,
    remove_extra_whitespaces: bool,
    pieces: HashMap<Box<str>, ScoredPiece>,
    longest_chars: usize,
    unknown: ScoredPiece,
}

#[derive(Clone, Copy)]
struct ScoredPiece {
    id: u32,
    score: f64,
}

/// The last token of the best segmentation of the text up to some byte.
#[derive(Clone, Copy)]
struct LatticeNode {
    start: usize,
    id: u32,
    total: f64,
}

impl Unigram {
    pub fn new(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<Self> {
        let mut pieces: HashMap<Box<str>, _> = HashMap::with_capacity(vocabulary.len());
        let mut worst = 0f64;
        let scores = vocabulary.scores(metadata)?;
        for token in vocabulary.in_rising_precedence() {
            if let Some(word) = token.as_word().filter(|word| word.len() <= MAX_TOKEN_BYTES) {
                let (id, score) = (token.id, f64::from(scores[token.id as usize]));
                pieces.insert(word.into(), ScoredPiece { id, score });
                worst = worst.min(score);
            }
        }
        let unknown = ScoredPiece {
            id: vocabulary.unk.ok_or_else(|| damaged("no unknown token"))?,
            score: worst - UNKNOWN_PENALTY,
        };
        let flag = |key| metadata.get(key).map(Option::unwrap_or_default);
        Ok(Self {
            charsmap: Charsmap::read(metadata)?,
            space_prefix: flag("tokenizer.ggml.add_space_prefix")?,
            remove_extra_whitespaces: flag("tokenizer.ggml.remove_extra_whitespaces")?,
            longest_chars: pieces
                .keys()
                .map(|word| word.chars().count())
                .fold(1, usize::max),
            pieces,
            unknown,
        })
    }

    /// Segments `text` with the Viterbi algorithm. Consecutive unknown characters become one token.
    fn viterbi(&self, text: &str, ids: &mut Vec<u32>) {
        let mut best: Vec<Option<LatticeNode>> = vec![None; text.len() + 1];
        for (start, _) in text.char_indices() {
            let before = best[start].map_or(0.0, |node| node.total);
            let letters = text[start..].char_indices().take(self.longest_chars);
            for (offset, letter) in letters {
                let end = start + offset + letter.len_utf8();
                let fallback = (offset == 0).then_some(&self.unknown);
                if let Some(&ScoredPiece { id, score }) =
                    self.pieces.get(&text[start..end]).or(fallback)
                {
                    let total = before + score;
                    if best[end].is_none_or(|node| total > node.total) {
                        best[end] = Some(LatticeNode { start, id, total });
                    }
                }
            }
        }
        let backwards = std::iter::successors(best[text.len()], |node| best[node.start]);
        let mut found: Vec<_> = backwards.map(|node| node.id).collect();
        found.dedup_by(|a, b| a == b && *a == self.unknown.id);
        ids.extend(found.into_iter().rev());
    }
}

impl TokenizerModel for Unigram {
    fn encode(&self, text: &[u8], ids: &mut Vec<u32>) -> Result<()> {
        let text = self.charsmap.apply(&String::from_utf8_lossy(text));
        let mut words: Vec<_> = text.split(' ').collect();
        if self.remove_extra_whitespaces {
            words.retain(|word| !word.is_empty());
        }
        let mut text = words.join(SPACE);
        if self.space_prefix && !text.is_empty() {
            text.insert_str(0, SPACE);
        }
        self.viterbi(&text, ids);
        Ok(())
    }
}
