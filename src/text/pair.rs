//! Joins a query and a document into one input, as a reranker was trained to see them.

use kiln_base::{Cause, Result};
use kiln_formats::gguf::Metadata;

use super::tokenizer::TextOrToken;
use super::{EncodeOptions, Tokenizer};

pub enum PairFormat<'a> {
    /// `[CLS] query [SEP] document [SEP]`, where the document has a token type of its own.
    Bert,
    /// `[CLS] query [SEP] document [SEP]`, without token types.
    ModernBert,
    /// `<s> query </s></s> document </s>`
    Roberta,
    /// A prompt with `{query}` and `{document}` in it.
    Template(&'a str),
}

impl<'a> PairFormat<'a> {
    pub fn of(metadata: &'a Metadata) -> Result<Self> {
        let architecture = metadata.get("general.architecture")?;
        Ok(match metadata.get("tokenizer.chat_template.rerank")? {
            Some(template) => Self::Template(template),
            None if architecture == Some("modern-bert") => Self::ModernBert,
            None if metadata.get("tokenizer.ggml.model")? == Some("bert") => Self::Bert,
            None => Self::Roberta,
        })
    }

    /// Returns the tokens, and the index at which the second token type starts, if the format has
    /// one.
    pub fn encode(
        &self,
        tokenizer: &Tokenizer,
        query: &str,
        document: &str,
    ) -> Result<(Vec<u32>, Option<usize>)> {
        if let Self::Template(template) = self {
            return Ok((fill(template, tokenizer, query, document)?, None));
        }
        let encode = |text: &str, add_special| {
            let options = EncodeOptions {
                add_special,
                parse_special: false,
            };
            tokenizer.encode(text.as_bytes(), options)
        };
        let [start, separator] = encode("", true)?[..] else {
            return Err(Cause::NoPairFormat.into());
        };
        let mut tokens = [vec![start], encode(query, false)?, vec![separator]].concat();
        let second_text = matches!(self, Self::Bert).then_some(tokens.len());
        if matches!(self, Self::Roberta) {
            tokens.push(separator);
        }
        tokens.extend(encode(document, false)?);
        tokens.push(separator);
        Ok((tokens, second_text))
    }
}

/// Fills in a rerank template. Control tokens and placeholders count only in the template, and not
/// in the query or the document.
fn fill(template: &str, tokenizer: &Tokenizer, query: &str, document: &str) -> Result<Vec<u32>> {
    let fill = |piece| match piece {
        TextOrToken::Token(id) => TextOrToken::Token(id),
        TextOrToken::Text(text) => {
            let text = String::from_utf8_lossy(text);
            let parts = text.split("{query}");
            let parts = parts.map(|part| part.replace("{document}", document));
            TextOrToken::Text(parts.collect::<Vec<_>>().join(query))
        }
    };
    let pieces = tokenizer.split_at_control(template.as_bytes());
    tokenizer.encode_pieces(pieces.into_iter().map(fill))
}
