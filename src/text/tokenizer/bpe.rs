//! Byte-pair encoding by a ranked list of merges, over bytes, as in GPT-2.

use kiln_base::Result;
use kiln_formats::gguf::{Metadata, StringArray};
use tokenizers::models::bpe::{BPE, BpeBuilder, Vocab};

use super::pre::PreType;
use super::split::Splitter;
use super::vocabulary::{TokenType, Vocabulary};
use super::{TokenizerModel, damaged, encode_word};

pub struct ByteBpe {
    pre: &'static PreType,
    splitter: Splitter,
    bpe: BPE,
}

impl ByteBpe {
    pub fn new(
        metadata: &Metadata,
        vocabulary: &Vocabulary,
        pre: &'static PreType,
    ) -> Result<Self> {
        let builder = builder(metadata, vocabulary)?.ignore_merges(pre.ignore_merges);
        Ok(Self {
            pre,
            splitter: Splitter::new(pre.rules),
            bpe: builder.build().map_err(damaged)?,
        })
    }
}

impl TokenizerModel for ByteBpe {
    fn encode(&self, text: &[u8], ids: &mut Vec<u32>) -> Result<()> {
        let (mut spelt, mut outcome) = (String::new(), Ok(()));
        let mut encode = |word: &[u8]| {
            if outcome.is_ok() {
                spelt.clear();
                spelt.extend(word.iter().map(|&byte| BYTES_TO_UNICODE[usize::from(byte)]));
                outcome = encode_word(&self.bpe, &spelt, ids);
            }
        };
        for chunk in text.utf8_chunks() {
            let text = (self.pre.normalize)(chunk.valid());
            (self.splitter).split(&text, &mut |word| encode(word.as_bytes()));
            encode(chunk.invalid());
        }
        outcome
    }

    fn decode(&self, token: &[u8], bytes: &mut Vec<u8>) {
        let byte = |letter| Some(BYTES_TO_UNICODE.iter().position(|&known| known == letter)? as u8);
        let text = str::from_utf8(token).ok();
        let decoded: Option<Vec<u8>> = text.and_then(|text| text.chars().map(byte).collect());
        // A token outside the alphabet was added later, and is spelt literally.
        bytes.extend_from_slice(decoded.as_deref().unwrap_or(token));
    }
}

/// GPT-2's `bytes_to_unicode` table, which has a character for each byte: the visible ones of
/// Latin-1 stand for themselves, and the others are numbered from U+0100.
const BYTES_TO_UNICODE: [char; 256] = {
    let mut letters = ['\0'; 256];
    let (mut byte, mut spare) = (0, 0x100);
    while byte < 256 {
        letters[byte] = byte as u8 as char;
        if !matches!(byte, 0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) {
            letters[byte] = char::from_u32(spare).unwrap();
            spare += 1;
        }
        byte += 1;
    }
    letters
};

fn builder(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<BpeBuilder> {
    let mut words = Vocab::with_capacity(vocabulary.len());
    for token in vocabulary.in_rising_precedence() {
        if let Ok(text) = str::from_utf8(token.text)
            && (token.is_text() || token.kind == TokenType::Byte)
        {
            words.insert(text.to_owned(), token.id);
        }
    }
    // Published files have merges that name absent tokens. Those can never apply, but the crate
    // would refuse them, or panic.
    let mut joined = String::new();
    let usable = |&(left, right): &(&str, &str)| {
        joined.clear();
        joined.extend([left, right]);
        [left, right, &joined]
            .iter()
            .all(|&word| words.contains_key(word))
    };
    let merges: &StringArray = metadata.require("tokenizer.ggml.merges")?;
    let merges = (merges.iter().filter_map(parse_merge).filter(usable))
        .map(|(left, right)| (left.to_owned(), right.to_owned()))
        .collect();
    Ok(BPE::builder().vocab_and_merges(words, merges))
}

/// Splits a merge at the space between its halves. The left half may itself begin with a space.
fn parse_merge(merge: &[u8]) -> Option<(&str, &str)> {
    let space = 1 + merge.iter().skip(1).position(|&byte| byte == b' ')?;
    let merge = str::from_utf8(merge).ok()?;
    Some((&merge[..space], &merge[space + 1..]))
}
