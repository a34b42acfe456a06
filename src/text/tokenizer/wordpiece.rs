//! BERT's WordPiece: each word is covered greedily, by the longest token first.

use kiln_base::Result;
use kiln_formats::gguf::Metadata;
use tokenizers::models::bpe::Vocab;
use tokenizers::models::wordpiece;
use tokenizers::normalizers::BertNormalizer;
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::{
    NormalizedString, Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer,
};

use super::vocabulary::Vocabulary;
use super::{SPACE, TokenizerModel, damaged, encode_word};

pub struct WordPiece {
    normalizer: BertNormalizer,
    model: wordpiece::WordPiece,
}

impl WordPiece {
    pub fn new(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<Self> {
        let mut normalizer = BertNormalizer::default();
        let lowercase = metadata.get("tokenizer.ggml.normalizer.lowercase")?;
        normalizer.lowercase = lowercase.unwrap_or(true);
        normalizer.strip_accents = metadata.get("tokenizer.ggml.normalizer.strip_accents")?;
        // GGUF marks the tokens that begin a word, and BERT those that continue one.
        let respell = |word: &str| match word.strip_prefix(SPACE) {
            Some(beginning) => beginning.to_owned(),
            None => format!("##{word}"),
        };
        let mut words: Vocab = (vocabulary.in_rising_precedence())
            .filter_map(|token| Some((respell(token.as_word()?), token.id)))
            .collect();
        let unknown = vocabulary.unk.ok_or_else(|| damaged("no unknown token"))?;
        words.insert("[UNK]".into(), unknown);
        let model = wordpiece::WordPiece::builder().vocab(words).build();
        let model = model.map_err(damaged)?;
        Ok(Self { normalizer, model })
    }
}

impl TokenizerModel for WordPiece {
    fn encode(&self, text: &[u8], ids: &mut Vec<u32>) -> Result<()> {
        let mut text = NormalizedString::from(&*String::from_utf8_lossy(text));
        self.normalizer.normalize(&mut text).map_err(damaged)?;
        let mut words = PreTokenizedString::from(text.get());
        BertPreTokenizer.pre_tokenize(&mut words).map_err(damaged)?;
        let words = words.get_splits(OffsetReferential::Normalized, OffsetType::None);
        (words.iter()).try_for_each(|(word, ..)| encode_word(&self.model, word, ids))
    }
}
