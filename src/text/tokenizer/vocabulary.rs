//! The tokens of a model, and which of them are special.

use std::collections::HashSet;

use kiln_base::{Error, Result};
use kiln_formats::gguf::{FromValue, Metadata, StringArray};

use super::ollama;

/// Both limits are several times what the largest published vocabularies need.
const MAX_TOKENS: usize = 1 << 21;
const MAX_TEXT_BYTES: usize = 16 << 20;

/// A file often leaves the token that ends a turn out of its end tokens, or marks
/// it as ordinary text. These spellings come from llama.cpp's list.
const END_TOKENS: &[&str] = &[
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<|tool_response>",
    "<turn|>",
    "<eos>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<EOT>",
    "[EOT]",
    "[EOS]",
    "[e~[",
    "<｜end▁of▁sentence｜>",
];

/// For each token of a fill-in-the-middle prompt, its keys in a file and its usual spellings, which
/// are those that llama.cpp knows.
#[rustfmt::skip]
const INFILL_TOKENS: [([&str; 2], &[&str]); 5] = [
    (["fim_pre", "prefix"], &["<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<｜fim▁begin｜>",
        "<PRE>", "▁<PRE>", "<|code_prefix|>"]),
    (["fim_suf", "suffix"], &["<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<｜fim▁hole｜>",
        "<SUF>", "▁<SUF>", "<|code_suffix|>"]),
    (["fim_mid", "middle"], &["<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<｜fim▁end｜>",
        "<MID>", "▁<MID>", "<|code_middle|>"]),
    (["fim_rep"; 2], &["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"]),
    (["fim_sep"; 2], &["<|file_sep|>"]),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenType {
    Normal,
    /// A token that marks structure. It prints nothing, and is matched in text only on request.
    Control,
    /// Text that is always one token, and is spelt literally.
    Added,
    /// One byte, spelt `<0xAB>`.
    Byte,
    /// A token that only pads the vocabulary.
    Unused,
}

impl TokenType {
    /// Converts from SentencePiece's numbering, which GGUF keeps. The unknown token counts as
    /// control.
    fn from_id(id: i32) -> Self {
        match id {
            1 => Self::Normal,
            2 | 3 => Self::Control,
            4 => Self::Added,
            6 => Self::Byte,
            _ => Self::Unused,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Token<'a> {
    pub id: u32,
    pub text: &'a [u8],
    pub kind: TokenType,
}

impl<'a> Token<'a> {
    /// Whether a model may cut this token out of plain text.
    pub fn is_text(&self) -> bool {
        matches!(self.kind, TokenType::Normal | TokenType::Added) && !self.text.is_empty()
    }

    /// The spelling of a text token, for the `tokenizers` crate, which takes only UTF-8.
    pub fn as_word(&self) -> Option<&'a str> {
        str::from_utf8(self.text).ok().filter(|_| self.is_text())
    }

    pub fn as_byte(&self) -> Option<u8> {
        let digits = self.text.strip_prefix(b"<0x")?.strip_suffix(b">")?;
        u8::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    }
}

pub struct Vocabulary {
    texts: StringArray,
    kinds: Vec<TokenType>,
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    pub unk: Option<u32>,
    /// The tokens at which generation stops.
    pub ends: Vec<u32>,
    /// The FIM tokens, in the order of [`INFILL_TOKENS`].
    pub infill: [Option<u32>; 5],
    is_phi3: bool,
}

impl Vocabulary {
    pub fn read(metadata: &Metadata) -> Result<Self> {
        let texts = read_texts(metadata)?;
        let types = per_token(metadata, "tokenizer.ggml.token_type", texts.len(), 1)?;
        let mut kinds = Vec::from_iter(types.into_iter().map(TokenType::from_id));
        ollama::retype(metadata, &mut kinds)?;
        let id = |name: &str, default: Option<u32>| -> Result<_> {
            // Converters write -1 for a token that the model lacks.
            let id = metadata.get::<i128>(&format!("tokenizer.ggml.{name}_token_id"))?;
            let id = id.map_or(default, |id| id.try_into().ok());
            Ok(id.filter(|&id| (id as usize) < texts.len()))
        };
        let model = metadata.require("tokenizer.ggml.model")?;
        let [bos, eos, unk] = match model {
            "llama" => [Some(1), Some(2), Some(0)],
            "t5" => [None, Some(1), Some(2)],
            "bert" => [id("cls", Some(101))?, Some(102), Some(100)],
            _ => [None; 3],
        };
        let mut eos = id("eos", eos)?;
        if model == "bert" {
            // The misspelling is the format's.
            eos = id("seperator", id("separator", eos)?)?;
        }
        let declared_ends = [eos, id("eot", None)?, id("eom", None)?];
        let tags = (0..)
            .zip(texts.iter())
            .filter(|(_, text)| text.ends_with(b">"));
        let (tags, mut infill) = (Vec::from_iter(tags), [None; 5]);
        for (token, ([key, old_key], spellings)) in infill.iter_mut().zip(INFILL_TOKENS) {
            let spelt = (tags.iter()).find(|tag| spellings.iter().any(|s| s.as_bytes() == tag.1));
            *token = id(key, id(old_key, spelt.map(|tag| tag.0))?)?;
        }
        let mut vocabulary = Self {
            texts: texts.clone(),
            kinds,
            bos: id("bos", bos)?,
            eos,
            unk: id("unknown", unk)?,
            ends: declared_ends.into_iter().flatten().collect(),
            infill,
            is_phi3: model == "llama" && texts.iter().any(|text| text == b"<|placeholder1|>"),
        };
        vocabulary.find_ends();
        // After filling a gap, a model may go on to another file or emit its FIM padding token, so
        // those tokens end generation too.
        let pad = tags
            .iter()
            .find(|tag| tag.1 == b"<|fim_pad|>")
            .map(|tag| tag.0);
        let after_gap = [id("fim_pad", pad)?, infill[3], infill[4]];
        vocabulary.ends.extend(after_gap.into_iter().flatten());
        vocabulary.add_listed_ends(metadata)?;
        Ok(vocabulary)
    }

    /// Adds the end tokens of the checkpoint's generation config, which Ollama's files list.
    fn add_listed_ends(&mut self, metadata: &Metadata) -> Result<()> {
        let listed = metadata.get::<Vec<i32>>("tokenizer.ggml.eos_token_ids")?;
        let listed = listed.into_iter().flatten().flat_map(u32::try_from);
        let len = self.len();
        let mut seen = HashSet::<u32>::from_iter(self.ends.iter().copied());
        (self.ends).extend(listed.filter(|&id| (id as usize) < len && seen.insert(id)));
        Ok(())
    }

    fn find_ends(&mut self) {
        let is_end = |token: &Token| match token.text {
            // Gemma and Qwen have this as an HTML tag.
            b"</s>" => token.kind == TokenType::Control,
            text => END_TOKENS.iter().any(|end| end.as_bytes() == text),
        };
        let found: Vec<_> = self.iter().filter(is_end).collect();
        // Where these exist (gpt-oss, Solar), `<|end|>` only closes one channel of a reply.
        let has_channels =
            (found.iter()).any(|end| matches!(end.text, b"<|return|>" | b"<|flush|>"));
        let found: Vec<_> = (found.iter())
            .filter(|end| !(has_channels && end.text == b"<|end|>"))
            .map(|end| end.id)
            .collect();
        for id in found {
            self.kinds[id as usize] = TokenType::Control;
            self.ends.push(id);
        }
    }

    pub fn len(&self) -> usize {
        self.kinds.len()
    }

    pub fn get(&self, id: u32) -> Option<Token<'_>> {
        let (text, kind) = (self.texts.get(id as usize)?, self.kinds[id as usize]);
        Some(Token { id, text, kind })
    }

    pub fn iter(&self) -> impl Iterator<Item = Token<'_>> {
        (0..self.len() as u32).filter_map(|id| self.get(id))
    }

    /// The tokens in the order in which to fill a map by spelling. Of two with one spelling, the
    /// one that the merges make comes last, and so stays: an ordinary token, and the first of
    /// those.
    pub fn in_rising_precedence(&self) -> impl Iterator<Item = Token<'_>> {
        let backwards = || (0..self.len() as u32).rev().filter_map(|id| self.get(id));
        let is_normal = |token: &Token| token.kind == TokenType::Normal;
        (backwards().filter(move |token| !is_normal(token))).chain(backwards().filter(is_normal))
    }

    pub fn scores(&self, metadata: &Metadata) -> Result<Vec<f32>> {
        per_token(metadata, "tokenizer.ggml.scores", self.len(), 0.0)
    }

    /// For each byte, its `<0xAB>` token, or else the unknown token.
    pub fn byte_fallback(&self) -> [Option<u32>; 256] {
        let mut ids = [self.unk; 256];
        for token in self.iter() {
            if let Some(byte) = token.as_byte() {
                ids[usize::from(byte)] = Some(token.id);
            }
        }
        ids
    }

    /// Phi-3 was trained with the whitespace after its turn markers removed, which GGUF has no key
    /// for.
    pub fn strips_space_after(&self, id: u32) -> bool {
        let is_marker = |token: Token| {
            matches!(token.kind, TokenType::Control | TokenType::Added)
                && !matches!(token.text, b"<s>" | b"<unk>" | b"<|endoftext|>")
        };
        self.is_phi3 && self.get(id).is_some_and(is_marker)
    }
}

fn read_texts(metadata: &Metadata) -> Result<&StringArray> {
    let texts = metadata.get::<&StringArray>("tokenizer.ggml.tokens")?;
    let Some(texts) = texts.filter(|texts| !texts.is_empty()) else {
        let problem = "the model has no vocabulary; convert it again with its tokenizer files";
        return Err(Error::Unsupported(problem.into()));
    };
    let (count, bytes) = (texts.len(), texts.iter().map(<[u8]>::len).sum::<usize>());
    if count > MAX_TOKENS || bytes > MAX_TEXT_BYTES {
        return Err(Error::Corrupt(format!(
            "the vocabulary has {count} tokens in {bytes} bytes, \
             and the limit is {MAX_TOKENS} in {MAX_TEXT_BYTES}"
        )));
    }
    Ok(texts)
}

/// Reads an optional array with an entry for each of `count` tokens.
fn per_token<T>(metadata: &Metadata, key: &str, count: usize, default: T) -> Result<Vec<T>>
where
    T: for<'a> FromValue<'a> + Clone,
{
    let mut values = metadata.get(key)?.unwrap_or_else(|| vec![default; count]);
    if values.len() < count {
        let problem = format!("`{key}` has {} entries for {count} tokens", values.len());
        return Err(Error::Corrupt(problem));
    }
    values.truncate(count);
    Ok(values)
}
