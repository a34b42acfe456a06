//! SentencePiece's BPE, which GGUF calls `llama`.
//!
//! It has no list of merges: any two neighbours join if together they spell a token, the best
//! score first. The `tokenizers` crate has no such model, and ranks cannot express its ties.
//!
//! Gemma 4 does rank its merges, but uses this code too, because the crate takes a second to load
//! its half a million merges.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use kiln_base::Result;
use kiln_formats::gguf::{Metadata, StringArray};

use super::vocabulary::{Token, Vocabulary};
use super::{SPACE, TokenizerModel, map_utf8};

/// Where a space is put before text, so that its first word is spelt like any other.
#[derive(Clone, Copy)]
pub enum SpacePrefix {
    Never,
    /// A space goes at the very start, unless one is already there.
    First,
    /// A space goes at the start, and after every control or added token.
    Always,
}

impl SpacePrefix {
    pub fn read(metadata: &Metadata, default: bool) -> Result<Self> {
        let wanted = metadata.get("tokenizer.ggml.add_space_prefix")?;
        let scheme = metadata.get("tokenizer.ggml.metaspace.prepend_scheme")?;
        Ok(match (scheme, wanted.unwrap_or(default)) {
            (Some("first"), _) => Self::First,
            (Some("never"), _) | (_, false) => Self::Never,
            (_, true) => Self::Always,
        })
    }

    pub fn applies(self, text: &[u8], at_start: bool) -> bool {
        match self {
            _ if text.is_empty() => false,
            Self::Never => false,
            Self::First => at_start && !text.starts_with(b" "),
            Self::Always => true,
        }
    }
}

pub struct SentencePiece {
    pieces: HashMap<Box<[u8]>, PieceEntry>,
    bytes: [Option<u32>; 256],
    /// If there is a list of merges, the priority of each `left right`, in place of the scores.
    merges: Option<HashMap<Box<[u8]>, i32>>,
    /// The bytes that some token has before a space. After any other, a space starts a token.
    before_space: [bool; 256],
}

struct PieceEntry {
    id: u32,
    /// An integer that sorts as the token's score does.
    priority: i32,
}

/// Two neighbouring symbols, `start..middle` and `middle..end`. The queue yields the highest
/// priority first, and of equals the leftmost.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Bigram {
    priority: i32,
    start: Reverse<usize>,
    middle: usize,
    end: usize,
}

impl SentencePiece {
    pub fn new(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<Self> {
        let scores = vocabulary.scores(metadata)?;
        let mut pieces = HashMap::with_capacity(vocabulary.len());
        let mut before_space = [false; 256];
        for Token { id, text, .. } in vocabulary.in_rising_precedence().filter(Token::is_text) {
            for at in (1..text.len()).filter(|&at| text[at..].starts_with(SPACE.as_bytes())) {
                before_space[usize::from(text[at - 1])] = true;
            }
            let priority = ordered(scores[id as usize]);
            pieces.insert(text.into(), PieceEntry { id, priority });
        }
        let bytes = vocabulary.byte_fallback();
        Ok(Self {
            pieces,
            bytes,
            merges: None,
            before_space,
        })
    }

    pub fn ranked(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<Self> {
        let list: &StringArray = metadata.require("tokenizer.ggml.merges")?;
        let mut merges = HashMap::with_capacity(list.len());
        merges.extend(list.iter().map(Box::from).zip((0..i32::MAX).rev()));
        Ok(Self {
            merges: Some(merges),
            ..Self::new(metadata, vocabulary)?
        })
    }

    /// Returns the length of a prefix of `text` whose end no token can cross. Merging a long text
    /// in such parts gives the same tokens, with a queue that stays in the processor's cache.
    fn first_part(&self, text: &[u8]) -> usize {
        const SHORTEST: usize = 256;
        let is_border = |&at: &usize| {
            text[at..].starts_with(SPACE.as_bytes())
                && !self.before_space[usize::from(text[at - 1])]
        };
        (SHORTEST..text.len()).find(is_border).unwrap_or(text.len())
    }

    /// Appends the ids of `text`, whose spaces are spelt as in the vocabulary.
    pub fn append(&self, text: &[u8], ids: &mut Vec<u32>) {
        let symbols = self.merge(text);
        let mut start = 0;
        while let Some(end) = symbols.end(start) {
            let symbol = &text[start..end];
            match self.pieces.get(symbol) {
                Some(entry) => ids.push(entry.id),
                None => ids.extend(symbol.iter().filter_map(|&byte| self.bytes[byte as usize])),
            }
            start = end;
        }
    }

    fn merge(&self, text: &[u8]) -> Symbols {
        let mut symbols = Symbols::characters(text);
        let bigram_at = |symbols: &Symbols, start: usize| {
            let middle = symbols.end(start)?;
            let end = symbols.end(middle)?;
            let joined = self.pieces.get(&text[start..end])?;
            let priority = match &self.merges {
                Some(merges) => {
                    *merges.get(&[&text[start..middle], &text[middle..end]].join(&b' ')[..])?
                }
                None => joined.priority,
            };
            Some(Bigram {
                priority,
                start: Reverse(start),
                middle,
                end,
            })
        };
        let bigrams = (0..text.len()).filter_map(|start| bigram_at(&symbols, start));
        let mut queue: BinaryHeap<_> = bigrams.collect();
        while let Some(bigram) = queue.pop() {
            let Reverse(start) = bigram.start;
            if symbols.join(start, bigram.middle, bigram.end) {
                let changed = symbols.before[start].into_iter().chain([start]);
                queue.extend(changed.filter_map(|start| bigram_at(&symbols, start)));
            }
        }
        symbols
    }
}

impl TokenizerModel for SentencePiece {
    fn encode(&self, text: &[u8], ids: &mut Vec<u32>) -> Result<()> {
        let text = map_utf8(text, |text| text.replace(' ', SPACE));
        let mut rest = &text[..];
        while !rest.is_empty() {
            let part;
            (part, rest) = rest.split_at(self.first_part(rest));
            self.append(part, ids);
        }
        Ok(())
    }
}

/// A doubly linked list of stretches of the text, each known by the offset at which it starts.
struct Symbols {
    ends: Vec<Option<usize>>,
    before: Vec<Option<usize>>,
}

impl Symbols {
    /// Makes one symbol of each character. A byte that is not UTF-8 counts as a character.
    fn characters(text: &[u8]) -> Self {
        let (mut ends, mut before) = (vec![None; text.len() + 1], vec![None; text.len() + 1]);
        let mut start = 0;
        for chunk in text.utf8_chunks() {
            let lengths = chunk.valid().chars().map(char::len_utf8);
            for length in lengths.chain(chunk.invalid().iter().map(|_| 1)) {
                ends[start] = Some(start + length);
                before[start + length] = Some(start);
                start += length;
            }
        }
        Self { ends, before }
    }

    /// Returns the end of the symbol at `start`, or `None` if no symbol starts there.
    fn end(&self, start: usize) -> Option<usize> {
        self.ends[start]
    }

    /// Merges two symbols. Returns false if either has meanwhile been merged with another
    /// neighbour.
    fn join(&mut self, start: usize, middle: usize, end: usize) -> bool {
        let intact = self.end(start) == Some(middle) && self.end(middle) == Some(end);
        if intact {
            (self.ends[start], self.ends[middle]) = (Some(end), None);
            self.before[end] = Some(start);
        }
        intact
    }
}

/// An integer that sorts as `score` does.
fn ordered(score: f32) -> i32 {
    let magnitude = score.abs().to_bits() as i32;
    if score < 0.0 { -magnitude } else { magnitude }
}
