//! A tokenizer made from a model's metadata.
//!
//! Text is cut at control tokens, then at added tokens, and what lies between goes to the
//! vocabulary's [`TokenizerModel`]. No model knows the control tokens, so text cannot merge into
//! one.

mod bpe;
mod characters;
mod charsmap;
#[cfg(any(fuzzing, test, feature = "fixtures"))]
pub mod fixtures;
mod ollama;
mod overflow;
mod pre;
mod sentencepiece;
mod special;
mod split;
mod stream;
#[cfg(test)]
mod tests;
mod unigram;
mod vocabulary;
mod wordpiece;

use std::borrow::Cow;

use kiln_base::{Cause, Error, Result, quoted};
use kiln_formats::gguf::Metadata;
use tokenizers::NormalizedString;

use bpe::ByteBpe;
use characters::CharacterBpe;
use pre::{Alphabet, PreType};
use sentencepiece::{SentencePiece, SpacePrefix};
use special::SpecialTokenMatcher;
use unigram::Unigram;
use vocabulary::{TokenType, Vocabulary};
use wordpiece::WordPiece;

pub use overflow::Excess;
pub(super) use special::TextOrToken;
pub(super) use stream::StreamDecoder;

#[derive(Clone, Copy, Debug, Default)]
pub struct EncodeOptions {
    /// Add the tokens that the model expects around a text, such as BOS.
    pub add_special: bool,
    /// Turn the text of a control token into that token.
    pub parse_special: bool,
}

pub struct Tokenizer {
    vocabulary: Vocabulary,
    model: Box<dyn TokenizerModel>,
    control: SpecialTokenMatcher,
    added: SpecialTokenMatcher,
    nfc: bool,
    space_prefix: SpacePrefix,
    /// The token that `add_special` puts before a text.
    first: Option<u32>,
    /// The token that `add_special` puts after a text.
    last: Option<u32>,
    warning: Option<Cause>,
    suppressed: Vec<u32>,
}

/// An algorithm that splits plain text into tokens.
trait TokenizerModel: Send + Sync {
    /// Appends the ids of `text`, which need not be UTF-8.
    fn encode(&self, text: &[u8], ids: &mut Vec<u32>) -> Result<()>;

    /// Appends the bytes that an ordinary token stands for.
    fn decode(&self, token: &[u8], bytes: &mut Vec<u8>) {
        bytes.extend(map_utf8(token, |text| text.replace(SPACE, " ")));
    }
}

/// How every vocabulary but a byte-level one writes a space.
const SPACE: &str = "▁";

/// A model, and the defaults that its kind implies for the keys that the file lacks. The defaults
/// are llama.cpp's, because files that were written for it rely on them.
struct ModelWithDefaults {
    model: Box<dyn TokenizerModel>,
    space_prefix: SpacePrefix,
    add_bos: bool,
    add_eos: bool,
    warning: Option<Cause>,
}

impl ModelWithDefaults {
    fn of(model: impl TokenizerModel + 'static) -> Self {
        Self {
            model: Box::new(model),
            space_prefix: SpacePrefix::Never,
            add_bos: false,
            add_eos: false,
            warning: None,
        }
    }

    fn read(metadata: &Metadata, vocabulary: &Vocabulary, pre: Option<&str>) -> Result<Self> {
        let kind: &str = metadata.require("tokenizer.ggml.model")?;
        Ok(match (kind, pre) {
            ("gemma4", _) | ("gpt2" | "llama", Some("gemma4" | "granite-embed-multi-311m")) => {
                Self {
                    space_prefix: SpacePrefix::read(metadata, false)?,
                    add_bos: true,
                    ..Self::of(SentencePiece::ranked(metadata, vocabulary)?)
                }
            }
            ("gpt2", _) if ollama::is_sentencepiece_as_gpt2(metadata)? => Self {
                space_prefix: SpacePrefix::read(metadata, ollama::adds_space_prefix(metadata)?)?,
                add_bos: true,
                ..Self::of(SentencePiece::ranked(metadata, vocabulary)?)
            },
            ("gpt2", _) => {
                let known = PreType::named(pre.unwrap_or("default"))?;
                let model = match known.alphabet {
                    Alphabet::Bytes => Self::of(ByteBpe::new(metadata, vocabulary, known)?),
                    Alphabet::Characters => Self {
                        space_prefix: SpacePrefix::read(metadata, false)?,
                        ..Self::of(CharacterBpe::new(metadata, vocabulary, known)?)
                    },
                };
                Self {
                    add_bos: known.add_bos,
                    warning: pre.is_none().then_some(Cause::UnnamedPreTokenizer),
                    ..model
                }
            }
            ("llama", _) => Self {
                space_prefix: SpacePrefix::read(metadata, ollama::adds_space_prefix(metadata)?)?,
                add_bos: true,
                ..Self::of(SentencePiece::new(metadata, vocabulary)?)
            },
            ("bert", _) => Self {
                add_bos: true,
                add_eos: true,
                ..Self::of(WordPiece::new(metadata, vocabulary)?)
            },
            ("t5", _) => Self {
                add_eos: true,
                ..Self::of(Unigram::new(metadata, vocabulary)?)
            },
            _ => {
                return Err(Error::Unsupported(format!(
                    "the tokenizer {} is not supported; use a model with a gpt2, llama, gemma4, \
                     bert or t5 tokenizer",
                    quoted(kind)
                )));
            }
        })
    }
}

impl Tokenizer {
    /// `pre_override` takes the place of `tokenizer.ggml.pre`, which only BPE with merges reads.
    pub fn new(metadata: &Metadata, pre_override: Option<&str>) -> Result<Self> {
        let vocabulary = Vocabulary::read(metadata)?;
        let pre = pre_override.or(ollama::pre_tokenizer(metadata)?);
        let defaults = ModelWithDefaults::read(metadata, &vocabulary, pre)?;

        let flag = |key, default| Ok::<_, Error>(metadata.get(key)?.unwrap_or(default));
        let mut add_bos = flag("tokenizer.ggml.add_bos_token", defaults.add_bos)?;
        let mut add_eos = flag("tokenizer.ggml.add_eos_token", defaults.add_eos)?;
        // These models fail without their BOS or EOS tokens, and files exist that wrongly turn them
        // off.
        match metadata.require("tokenizer.ggml.model")? {
            kind if kind == "gemma4" || pre == Some("gemma4") => add_bos = true,
            "bert" => (add_bos, add_eos) = (true, true),
            _ => {}
        }
        let bos = vocabulary.bos.and_then(|id| vocabulary.get(id));
        add_bos |= bos.is_some_and(|bos| ollama::needs_bos(metadata, bos));
        let mut added = SpecialTokenMatcher::new(&vocabulary, TokenType::Added)?;
        added.prefer_ordinary_twins(&vocabulary, &*defaults.model);
        Ok(Self {
            model: defaults.model,
            control: SpecialTokenMatcher::new(&vocabulary, TokenType::Control)?,
            added,
            nfc: flag("tokenizer.ggml.normalizer.nfc", false)?,
            space_prefix: defaults.space_prefix,
            first: vocabulary.bos.filter(|_| add_bos),
            last: vocabulary.eos.filter(|_| add_eos),
            warning: defaults.warning,
            suppressed: metadata
                .get("tokenizer.ggml.suppress_tokens")?
                .unwrap_or_default(),
            vocabulary,
        })
    }

    /// A warning to show once, which says that the ids may not be those of the original model.
    pub fn warning(&self) -> Option<&Cause> {
        self.warning.as_ref()
    }

    /// The number of tokens. A model's output matrix may be padded to more rows.
    #[allow(clippy::len_without_is_empty, reason = "a vocabulary is never empty")]
    pub fn len(&self) -> usize {
        self.vocabulary.len()
    }

    /// The token that the model expects before a text, if any.
    pub fn bos(&self) -> Option<u32> {
        self.first
    }

    /// Whether generation stops at `token`.
    pub fn is_end(&self, token: u32) -> bool {
        self.vocabulary.ends.contains(&token)
    }

    /// The tokens that the model's maker says should never be sampled.
    pub fn suppressed(&self) -> &[u32] {
        &self.suppressed
    }

    /// The tokens at which generation stops.
    pub fn ends(&self) -> &[u32] {
        &self.vocabulary.ends
    }

    /// Whether `token` is a control token, which marks structure and is not text.
    pub fn is_control(&self, token: u32) -> bool {
        (self.vocabulary.get(token)).is_some_and(|token| token.kind == TokenType::Control)
    }

    /// The bytes that a token stands for, or a control token's spelling.
    pub fn token_bytes(&self, token: u32) -> Vec<u8> {
        let mut bytes = Vec::new();
        if let Some(token) = self.vocabulary.get(token) {
            match token.kind {
                TokenType::Normal => self.model.decode(token.text, &mut bytes),
                TokenType::Added | TokenType::Control => bytes.extend_from_slice(token.text),
                TokenType::Byte => bytes.extend(token.as_byte()),
                TokenType::Unused => {}
            }
        }
        bytes
    }

    /// Encodes plain text from the middle of a longer one, so with no space put before it.
    pub fn encode_fragment(&self, text: &[u8]) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        for piece in self.added.split(text) {
            match piece {
                TextOrToken::Token(id) => ids.push(id),
                TextOrToken::Text(text) => self.model.encode(text, &mut ids)?,
            }
        }
        Ok(ids)
    }

    pub fn encode(&self, text: &[u8], options: EncodeOptions) -> Result<Vec<u32>> {
        let ids = match options.parse_special {
            true => self.encode_pieces(self.split_at_control(text))?,
            false => self.encode_pieces([TextOrToken::Text(text)])?,
        };
        Ok(match options.add_special {
            true => self.with_special(ids),
            false => ids,
        })
    }

    pub(super) fn with_special(&self, ids: Vec<u32>) -> Vec<u32> {
        self.first.into_iter().chain(ids).chain(self.last).collect()
    }

    /// Detokenizes with the control tokens spelt out, and U+FFFD for what is not UTF-8.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.check(tokens)?;
        let bytes: Vec<_> = tokens.iter().flat_map(|&id| self.token_bytes(id)).collect();
        Ok(String::from_utf8_lossy(&bytes).into())
    }

    pub fn check(&self, tokens: &[u32]) -> Result<()> {
        let len = self.len();
        match tokens.iter().find(|&&id| id as usize >= len) {
            Some(id) => Err(Error::Input(format!(
                "{id} is no token; use ids under {len}"
            ))),
            None => Ok(()),
        }
    }

    pub(super) fn split_at_control<'a>(&self, text: &'a [u8]) -> Vec<TextOrToken<&'a [u8]>> {
        self.control.split(text)
    }

    /// Encodes the pieces of one text, in which no further control tokens are sought.
    pub(super) fn encode_pieces<T: AsRef<[u8]>>(
        &self,
        pieces: impl IntoIterator<Item = TextOrToken<T>>,
    ) -> Result<Vec<u32>> {
        /// Tokenizing can take twenty times a text's size in memory, so larger ones take turns.
        const LARGE_BYTES: usize = 1 << 20;
        static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let mut ids = Vec::new();
        for piece in pieces {
            match piece {
                TextOrToken::Token(id) => ids.push(id),
                TextOrToken::Text(text) => {
                    let _turn = (text.as_ref().len() > LARGE_BYTES).then(|| TURN.lock());
                    self.encode_text(text.as_ref(), &mut ids)?
                }
            }
        }
        Ok(ids)
    }

    fn encode_text(&self, text: &[u8], ids: &mut Vec<u32>) -> Result<()> {
        for piece in self.added.split(text) {
            match piece {
                TextOrToken::Token(id) => ids.push(id),
                TextOrToken::Text(text) => {
                    let text = self.normalize(text, ids.last().copied());
                    self.model.encode(&text, ids)?;
                }
            }
        }
        Ok(())
    }

    /// Prepares the plain text that follows the token `after`.
    fn normalize<'a>(&self, mut text: &'a [u8], after: Option<u32>) -> Cow<'a, [u8]> {
        if after.is_some_and(|token| self.vocabulary.strips_space_after(token)) {
            text = text.trim_ascii_start();
        }
        let mut text = Cow::Borrowed(text);
        if self.nfc && !text.is_ascii() {
            text = map_utf8(&text, |text| {
                NormalizedString::from(text).nfc().get().into()
            })
            .into();
        }
        if self.space_prefix.applies(&text, after.is_none()) {
            text.to_mut().insert(0, b' ');
        }
        text
    }

    /// Leaves exactly one BOS at the start, if the model wants one or `ids` brought any.
    pub(super) fn start_with_one_bos(&self, ids: &mut Vec<u32>) {
        let bos = self.vocabulary.bos;
        let written = ids.iter().take_while(|&&id| Some(id) == bos).count();
        ids.splice(..written, if written > 0 { bos } else { self.first });
    }

    /// A prompt without the BOS that every encoding puts before it.
    pub fn without_added_bos<'a>(&self, ids: &'a [u32]) -> &'a [u32] {
        ids.strip_prefix(self.first.as_slice()).unwrap_or(ids)
    }

    /// The token as the vocabulary spells it.
    pub(super) fn spelling(&self, token: u32) -> Option<&[u8]> {
        self.vocabulary.get(token).map(|token| token.text)
    }

    /// The punctuation characters with which control tokens begin or end.
    pub(super) fn control_edges(&self) -> &[char] {
        &self.control.edges
    }

    /// The FIM tokens that introduce the prefix, the suffix, the middle, the repository and a file.
    pub(super) fn infill_tokens(&self) -> [Option<u32>; 5] {
        self.vocabulary.infill
    }

    /// The special tokens that a chat template knows by name.
    pub(super) fn named_tokens(&self) -> [(&'static str, Option<u32>); 3] {
        let Vocabulary { bos, eos, unk, .. } = self.vocabulary;
        [("bos_token", bos), ("eos_token", eos), ("unk_token", unk)]
    }
}

/// Rewrites the stretches of `bytes` that are UTF-8, and keeps the rest.
fn map_utf8(bytes: &[u8], rewrite: impl Fn(&str) -> String) -> Vec<u8> {
    let mut mapped = Vec::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        mapped.extend_from_slice(rewrite(chunk.valid()).as_bytes());
        mapped.extend_from_slice(chunk.invalid());
    }
    mapped
}

/// Appends the ids that a model of the `tokenizers` crate gives to one word.
fn encode_word(model: &impl tokenizers::Model, word: &str, ids: &mut Vec<u32>) -> Result<()> {
    let tokens = model.tokenize(word).map_err(damaged)?;
    ids.extend(tokens.iter().map(|token| token.id));
    Ok(())
}

fn damaged(cause: impl ToString) -> Error {
    let cause = quoted(&cause.to_string());
    Error::Corrupt(format!("the model's vocabulary is damaged: {cause}"))
}
