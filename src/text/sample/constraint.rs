//! Constrained decoding with llguidance.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use kiln_base::parallel::on_deep_stack;
use kiln_base::{Error, Result};
use llguidance::ParserFactory;
use llguidance::toktrie::{SimpleVob, TokEnv, TokRxInfo, TokTrie, TokenizerEnv};

use super::matcher::Matcher;
use crate::{Grammar, Tokenizer};

/// llguidance's trie cannot hold a much longer token. No published vocabulary has one.
const MAX_TOKEN_BYTES: usize = 1000;

/// Compiles grammars for one vocabulary.
pub struct Grammars {
    tokenizer: Arc<Tokenizer>,
    factory: OnceLock<Result<Arc<ParserFactory>, String>>,
}

impl Grammars {
    pub fn new(tokenizer: Arc<Tokenizer>) -> Self {
        let factory = OnceLock::new();
        Self { tokenizer, factory }
    }

    pub fn compile(&self, grammar: &Grammar) -> Result<Constraint> {
        let factory = self.factory.get_or_init(|| factory(&self.tokenizer));
        let factory = factory.as_ref().map_err(|cause| {
            Error::Unsupported(format!(
                "this model cannot follow a grammar: {cause}; use another model"
            ))
        })?;
        // Both compilers recurse from a rule to the rules that it names.
        let matchers = on_deep_stack(|| {
            let sources = grammar.alternatives(&self.tokenizer)?;
            let matchers = sources.iter().map(|it| Matcher::new(factory, it));
            matchers.collect::<Result<_>>()
        })?;
        let mut constraint = Constraint {
            matchers: matchers?,
            forced: VecDeque::new(),
            is_complete: false,
            precomputed: None,
            used_mask: [false; 2],
            end: factory.tok_env().eos_token(),
        };
        constraint.look_ahead()?;
        Ok(constraint)
    }
}

fn factory(tokenizer: &Arc<Tokenizer>) -> Result<Arc<ParserFactory>, String> {
    let ends = tokenizer.ends();
    let &end = ends.first().ok_or("it has no end token")?;
    let word = |token| match tokenizer.token_bytes(token) {
        bytes if bytes.len() > MAX_TOKEN_BYTES => Vec::new(),
        bytes if tokenizer.is_control(token) => {
            [&[TokTrie::SPECIAL_TOKEN_MARKER], &*bytes].concat()
        }
        // llguidance reserves that byte, and it never occurs in UTF-8.
        bytes if bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) => Vec::new(),
        bytes => bytes,
    };
    let count = tokenizer.len() as u32;
    let words = Vec::from_iter((0..count).map(word));
    let vocabulary: TokEnv = Arc::new(GuidanceEnv {
        trie: TokTrie::from(&TokRxInfo::new(count, end), &words).with_eos_tokens(ends),
        tokenizer: tokenizer.clone(),
    });
    let mut factory = ParserFactory::new_simple(&vocabulary).map_err(|e| e.to_string())?;
    let limits = factory.quiet().limits_mut();
    limits.verbose_errors = false;
    // A recursive GBNF grammar is parsed by the character, which takes many more items.
    (limits.max_items_in_row, limits.step_max_items) = (20_000, 5_000_000);
    limits.step_lexer_fuel = 2_000_000;
    // One lexer has the patterns of all the tools.
    limits.initial_lexer_fuel = 4_000_000;
    Ok(factory.into())
}

struct GuidanceEnv {
    trie: TokTrie,
    tokenizer: Arc<Tokenizer>,
}

impl TokenizerEnv for GuidanceEnv {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        let tokens = self.tokenizer.encode_fragment(bytes).ok();
        let exact = tokens.filter(|tokens| self.trie.decode_raw(tokens) == bytes);
        exact.unwrap_or_else(|| self.trie.greedy_tokenize(bytes))
    }
}

/// The state of a sequence in its grammar.
#[derive(Clone)]
pub struct Constraint {
    /// One matcher for each of the grammar's alternatives that the text still fits.
    matchers: Vec<Matcher>,
    /// The tokens that must come next. The matcher is already past them.
    forced: VecDeque<u32>,
    is_complete: bool,
    end: u32,
    /// The mask of the next token, if [`Self::precompute_mask`] has made it.
    precomputed: Option<SimpleVob>,
    /// Whether the current and the previous token needed a whole mask.
    used_mask: [bool; 2],
}

impl Constraint {
    pub(super) fn is_finished(&self) -> bool {
        self.forced.is_empty() && self.matchers.iter().all(Matcher::is_stopped)
    }

    pub(super) fn is_complete(&self) -> bool {
        self.forced.is_empty() && self.is_complete
    }

    /// An end token, if the text may end here.
    pub(super) fn end(&self) -> Option<u32> {
        self.is_complete().then_some(self.end)
    }

    pub(super) fn forced_token(&self) -> Option<u32> {
        (self.forced.front().copied()).or(self.is_finished().then_some(self.end))
    }

    pub(super) fn allows(&mut self, token: u32) -> bool {
        (self.matchers.iter_mut()).any(|matcher| matcher.allows(token))
    }

    pub(super) fn mask(&mut self) -> Result<SimpleVob> {
        self.used_mask[0] = true;
        (self.precomputed.take()).map_or_else(|| union_mask(&mut self.matchers), Ok)
    }

    /// Computes the next token's mask while the device runs, if the previous token needed one. Most
    /// tokens need none, and a mask often takes longer than the step that it overlaps.
    pub(super) fn precompute_mask(&mut self) {
        if self.used_mask[1] && self.precomputed.is_none() && self.forced_token().is_none() {
            // A failure stops a matcher for good, and this mask may never be needed.
            let mut trials = Vec::from_iter(self.matchers.iter().map(Matcher::trial));
            self.precomputed = union_mask(&mut trials).ok();
        }
    }

    /// Advances past `token`, which must be the forced token if there is one, and otherwise an
    /// allowed one.
    pub(super) fn accept(&mut self, token: u32) -> Result<()> {
        (self.precomputed, self.used_mask) = (None, [false, self.used_mask[0]]);
        if self.is_finished() || self.forced.pop_front().is_some() {
            return Ok(());
        }
        if self.matchers.len() > 1 {
            self.matchers.retain_mut(|matcher| matcher.allows(token));
        }
        for matcher in self.matchers.iter_mut().filter(|m| !m.is_stopped()) {
            matcher.consume(token)?;
        }
        self.look_ahead()
    }

    pub(super) fn take_forced(&mut self, most: usize) -> Result<Vec<u32>> {
        Ok(self.forced.drain(..most.min(self.forced.len())).collect())
    }

    fn look_ahead(&mut self) -> Result<()> {
        if let [matcher] = &mut self.matchers[..]
            && !matcher.is_stopped()
        {
            self.forced = matcher.consume_forced().into();
        }
        self.is_complete = false;
        for matcher in &mut self.matchers {
            self.is_complete |= matcher.is_accepting()?;
        }
        Ok(())
    }
}

fn union_mask(matchers: &mut [Matcher]) -> Result<SimpleVob> {
    let mut union = matchers[0].mask()?;
    for matcher in &mut matchers[1..] {
        union.or(&matcher.mask()?);
    }
    Ok(union)
}

#[cfg(any(test, feature = "fixtures"))]
impl Constraint {
    /// Whether the grammar accepts the text of `tokens`. Forced text may be tokenized differently.
    pub fn spells(mut self, tokens: &[u32], tokenizer: &Tokenizer) -> bool {
        let pieces = |&token: &u32| match tokenizer.is_control(token) {
            true => vec![token],
            false => {
                let bytes = tokenizer.token_bytes(token).into_iter();
                Vec::from_iter(bytes.flat_map(|b| tokenizer.encode_fragment(&[b]).unwrap()))
            }
        };
        let mut rest = &Vec::from_iter(tokens.iter().flat_map(pieces))[..];
        loop {
            let forced = Vec::from_iter(
                self.take_forced(usize::MAX)
                    .unwrap()
                    .iter()
                    .flat_map(pieces),
            );
            rest = match rest.strip_prefix(&forced[..]) {
                Some([]) => return self.is_complete(),
                Some([next, rest @ ..]) if self.allows(*next) => {
                    // With several alternatives, a mask allows only the canonical tokenization of
                    // forced text.
                    assert!(self.matchers.len() > 1 || self.mask().unwrap().is_allowed(*next));
                    self.accept(*next).unwrap();
                    rest
                }
                _ => return false,
            };
        }
    }
}

#[cfg(test)]
impl Constraint {
    /// Chooses among the allowed tokens at random. Returns `None` if the text has not ended after
    /// `most` of them, and panics if the grammar leads to a dead end.
    pub fn random_text(mut self, rng: &mut fastrand::Rng, most: usize) -> Option<Vec<u32>> {
        let mut tokens = Vec::new();
        while tokens.len() < most && !self.is_complete() {
            let token = self.forced_token().unwrap_or_else(|| {
                let allowed = self.mask().unwrap().to_list();
                rng.choice(allowed).unwrap()
            });
            self.accept(token).unwrap();
            tokens.push(token);
        }
        self.is_complete().then_some(tokens)
    }
}
