//! BPE over the characters of each word, for the `gpt2` vocabularies that are not byte-level.

use kiln_base::Result;
use kiln_formats::gguf::Metadata;

use super::TokenizerModel;
use super::pre::PreType;
use super::sentencepiece::SentencePiece;
use super::split::Splitter;
use super::vocabulary::Vocabulary;

pub struct CharacterBpe {
    pre: &'static PreType,
    splitter: Splitter,
    merges: SentencePiece,
}

impl CharacterBpe {
    pub fn new(
        metadata: &Metadata,
        vocabulary: &Vocabulary,
        pre: &'static PreType,
    ) -> Result<Self> {
        Ok(Self {
            pre,
            splitter: Splitter::new(pre.rules),
            merges: SentencePiece::ranked(metadata, vocabulary)?,
        })
    }
}

impl TokenizerModel for CharacterBpe {
    fn encode(&self, text: &[u8], ids: &mut Vec<u32>) -> Result<()> {
        let mut encode = |word: &[u8]| self.merges.append(word, ids);
        for chunk in text.utf8_chunks() {
            let text = (self.pre.normalize)(chunk.valid());
            (self.splitter).split(&text, &mut |word| encode(word.as_bytes()));
            encode(chunk.invalid());
        }
        Ok(())
    }
}
