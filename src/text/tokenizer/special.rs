//! Finds the control and added tokens, which are matched by their spelling before any merging.

use std::collections::{BTreeSet, HashMap};

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};
use kiln_base::Result;

use super::vocabulary::{Token, TokenType, Vocabulary};
use super::{TokenizerModel, damaged};

pub enum TextOrToken<T> {
    Text(T),
    Token(u32),
}

pub struct SpecialTokenMatcher {
    searcher: AhoCorasick,
    ids: Vec<u32>,
    /// The punctuation characters with which the tokens begin or end.
    pub edges: Vec<char>,
}

impl SpecialTokenMatcher {
    pub fn new(vocabulary: &Vocabulary, kind: TokenType) -> Result<Self> {
        // A spelling that is not UTF-8 could match inside a character.
        let findable = |token: &Token| !token.text.is_empty() && str::from_utf8(token.text).is_ok();
        let tokens = vocabulary.iter().filter(|token| token.kind == kind);
        let (ids, texts): (Vec<_>, Vec<_>) = (tokens.filter(findable))
            .map(|token| (token.id, token.text))
            .unzip();
        let spellings = texts.iter().filter_map(|text| str::from_utf8(text).ok());
        let edges = spellings.flat_map(|text| [text.chars().next(), text.chars().next_back()]);
        let is_sign = |letter: &char| !letter.is_alphanumeric() && !letter.is_whitespace();
        let edges = Vec::from_iter(BTreeSet::from_iter(edges.flatten().filter(is_sign)));
        let searcher = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            // A DFA could take a kilobyte for each byte of the spellings.
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .build(texts)
            .map_err(damaged)?;
        Ok(Self {
            searcher,
            ids,
            edges,
        })
    }

    /// Where an ordinary token has the same spelling and the same text as one of these, gives that
    /// token, as the `tokenizers` library does. It is the one that the model was trained on.
    pub fn prefer_ordinary_twins(&mut self, vocabulary: &Vocabulary, model: &dyn TokenizerModel) {
        let spelling = |id: u32| vocabulary.get(id).map(|token| token.text);
        let spellings = self.ids.iter().filter_map(|&id| spelling(id));
        let mut twins: HashMap<_, _> = spellings.map(|text| (text, None)).collect();
        for token in vocabulary.iter() {
            if token.kind == TokenType::Normal
                && let Some(twin @ None) = twins.get_mut(token.text)
            {
                let mut text = Vec::new();
                model.decode(token.text, &mut text);
                *twin = (text == token.text).then_some(token.id);
            }
        }
        for id in &mut self.ids {
            *id = spelling(*id).and_then(|text| twins[text]).unwrap_or(*id);
        }
    }

    /// Splits `text` at the tokens. No fragment of text is empty.
    pub fn split<'a>(&self, text: &'a [u8]) -> Vec<TextOrToken<&'a [u8]>> {
        let between = |text: &'a [u8]| (!text.is_empty()).then_some(TextOrToken::Text(text));
        let mut pieces = Vec::new();
        let mut done = 0;
        for found in self.searcher.find_iter(text) {
            pieces.extend(between(&text[done..found.start()]));
            pieces.push(TextOrToken::Token(self.ids[found.pattern().as_usize()]));
            done = found.end();
        }
        pieces.extend(between(&text[done..]));
        pieces
    }
}
