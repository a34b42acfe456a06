//! Constrained decoding with llguidance.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use kiln_base::parallel::on_deep_stack;
use kiln_base::{Error, Result, one_line};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{SimpleVob, TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};

use crate::{Grammar, Tokenizer};

/// llguidance's trie cannot hold a much longer token. No published vocabulary has one.
const MAX_TOKEN_BYTES: usize = 1000;

/// Compiles grammars for one vocabulary.
pub struct Grammars {
    tokenizer: Arc<Tokenizer>,
    factory: OnceLock<Result<ParserFactory, String>>,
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
        let start = |source| {
            let parser = factory.create_parser(TopLevelGrammar::from_lark(source));
            Ok(Matcher::new(Ok(parser.map_err(unusable)?)))
        };
        // Both compilers recurse from a rule to the rules that it names.
        let matchers = on_deep_stack(|| {
            let sources = grammar.alternatives(&self.tokenizer)?;
            sources.into_iter().map(start).collect::<Result<_>>()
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

fn factory(tokenizer: &Arc<Tokenizer>) -> Result<ParserFactory, String> {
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
    Ok(factory)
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
        (self.matchers.iter_mut()).any(|matcher| takes(matcher, token))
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
            self.precomputed = union_mask(&mut self.matchers.clone()).ok();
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
            self.matchers.retain_mut(|matcher| takes(matcher, token));
        }
        for matcher in self.matchers.iter_mut().filter(|m| !m.is_stopped()) {
            matcher.consume_token(token).map_err(failed)?;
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
            self.forced = matcher.consume_ff_tokens().into();
        }
        self.is_complete = false;
        for matcher in &mut self.matchers {
            self.is_complete |= matcher.is_accepting().map_err(failed)?;
        }
        Ok(())
    }
}

fn union_mask(matchers: &mut [Matcher]) -> Result<SimpleVob> {
    let mut union = matchers[0].compute_mask_or_eos().map_err(failed)?;
    for matcher in &mut matchers[1..] {
        union.or(&matcher.compute_mask_or_eos().map_err(failed)?);
    }
    Ok(union)
}

fn takes(matcher: &mut Matcher, token: u32) -> bool {
    if matcher.is_stopped() {
        return (matcher.tok_env()).is_ok_and(|env| env.tok_trie().eos_tokens().contains(&token));
    }
    matches!(matcher.validate_tokens(&[token]), Ok(1))
}

fn unusable(error: impl ToString) -> Error {
    let cause = cause(&error.to_string());
    let cause = match cause.split_once("Unimplemented keys: ") {
        Some((_, keys)) => {
            let keys = keys.trim_matches(['[', ']']);
            return Error::Input(format!(
                "the JSON schema uses {keys}, which cannot be enforced; leave it out"
            ));
        }
        None if cause.contains("oneOf constraints") => {
            "\"oneOf\" needs alternatives that cannot overlap, unlike \"anyOf\""
        }
        None => &cause,
    };
    Error::Input(format!(
        "the grammar or schema cannot be used: {cause}; change it"
    ))
}

fn failed(error: impl ToString) -> Error {
    let cause = match cause(&error.to_string()) {
        cause if cause.starts_with("NoExtension") => "no token fits it here".into(),
        cause if cause.contains("Too many items") => "it takes too much work for one token".into(),
        cause => cause,
    };
    Error::Input(format!(
        "the grammar cannot be followed: {cause}; simplify it"
    ))
}

/// Strips the listing and the position from llguidance's message, because they refer to generated
/// source.
fn cause(message: &str) -> String {
    let is_listing = |line: &str| {
        let number = line.split_once(" | ").map(|(number, _)| number.trim());
        number.is_some_and(|number| number.parse::<u32>().is_ok()) || line == "<non-verbose/>"
    };
    let lines = Vec::from_iter(message.lines().take_while(|line| !is_listing(line)));
    let text = one_line(&lines.join(" "));
    let after_position = text
        .strip_prefix("at ")
        .and_then(|rest| rest.split_once("): "));
    let text = after_position.map_or(&*text, |(_, rest)| rest);
    let text = text.trim_start_matches("failed to compile JSON schema: ");
    text.chars().take(300).collect()
}

#[cfg(test)]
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
