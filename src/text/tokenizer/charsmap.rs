//! SentencePiece's precompiled normalisation rules.
//!
//! The blob is a little-endian byte count, a double-array trie of that size in Darts-clone's
//! layout, and the NUL-terminated replacements that its leaves point at. The `tokenizers` crate
//! reads it too, but takes the shortest match and panics on a damaged trie.

use std::ffi::CStr;

use kiln_base::Result;
use kiln_formats::gguf::{Metadata, MetadataValue};

use super::{damaged, ollama};

/// Bounds the work for each character. NFKC's longest replacement has 33 bytes.
const MAX_RULE_BYTES: usize = 64;

#[derive(Default)]
pub struct Charsmap {
    trie: Vec<TrieUnit>,
    replacements: Vec<u8>,
}

#[derive(Clone, Copy)]
struct TrieUnit(u32);

impl TrieUnit {
    const IS_LEAF: u32 = 1 << 31;

    fn is_reached_by(self, byte: u8) -> bool {
        self.0 & (Self::IS_LEAF | 0xFF) == u32::from(byte)
    }

    fn has_leaf(self) -> bool {
        self.0 & (1 << 8) != 0
    }

    /// The child for a byte is at this unit's index, XOR this, XOR the byte. Its leaf is child 0.
    fn offset(self) -> usize {
        let shift = if self.0 & (1 << 9) != 0 { 8 } else { 0 };
        ((self.0 >> 10) << shift) as usize
    }

    fn leaf_value(self) -> usize {
        (self.0 & !Self::IS_LEAF) as usize
    }
}

impl Charsmap {
    pub fn read(metadata: &Metadata) -> Result<Self> {
        let parsed = match metadata.value("tokenizer.ggml.precompiled_charsmap") {
            Some(MetadataValue::Numbers(_, blob)) if !blob.is_empty() => Self::parse(blob),
            Some(MetadataValue::Numbers(..)) | None => Some(Self::default()),
            Some(MetadataValue::StringArray(letters)) => {
                ollama::charsmap(letters).and_then(|blob| Self::parse(&blob))
            }
            Some(_) => None,
        };
        parsed.ok_or_else(|| damaged("precompiled_charsmap"))
    }

    fn parse(blob: &[u8]) -> Option<Self> {
        let (size, rest) = blob.split_first_chunk()?;
        let (trie, replacements) = rest.split_at_checked(u32::from_le_bytes(*size) as usize)?;
        let units = trie.as_chunks().0.iter();
        Some(Self {
            trie: units
                .map(|&unit| TrieUnit(u32::from_le_bytes(unit)))
                .collect(),
            replacements: replacements.to_vec(),
        })
    }

    pub fn apply(&self, mut text: &str) -> String {
        let mut normalized = String::with_capacity(text.len());
        while let Some(next) = text.chars().next() {
            let unchanged = || text.split_at(next.len_utf8());
            let (replacement, rest) = self.longest_rule(text).unwrap_or_else(unchanged);
            normalized.push_str(replacement);
            text = rest;
        }
        normalized
    }

    /// Returns what replaces the start of `text`, and the text after that.
    fn longest_rule<'a>(&self, text: &'a str) -> Option<(&str, &'a str)> {
        let mut children = self.trie.first()?.offset();
        let mut longest = None;
        for (length, byte) in (1..=MAX_RULE_BYTES).zip(text.bytes()) {
            let index = children ^ usize::from(byte);
            let Some(unit) = self.trie.get(index).filter(|unit| unit.is_reached_by(byte)) else {
                break;
            };
            children = index ^ unit.offset();
            if unit.has_leaf() {
                longest = Some((length, children));
            }
        }
        let (length, leaf) = longest?;
        let stored = self.replacements.get(self.trie.get(leaf)?.leaf_value()..)?;
        let replacement = CStr::from_bytes_until_nul(&stored[..stored.len().min(MAX_RULE_BYTES)]);
        Some((replacement.ok()?.to_str().ok()?, text.get(length..)?))
    }
}
