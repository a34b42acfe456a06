//! llguidance's matcher, with Kiln's errors and the [`fallback`] of a lenient schema.
//!
//! The lexer builds its states on demand, so a pattern can prove too costly only in the middle of a
//! reply. The matcher is then replaced by one for a wider grammar, which is led through the tokens
//! so far.

use std::sync::Arc;

use kiln_base::parallel::on_deep_stack;
use kiln_base::{Error, Result, one_line};
use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::SimpleVob;

use crate::grammar::fallback;

/// The lexer gets new fuel only with a mask, and a reply that keeps to its grammar needs none. A
/// long string with a `maxLength` spends fuel on every character, so a mask is made this often.
const REFUEL_TOKENS: usize = 256;

#[derive(Clone)]
pub struct Matcher {
    inner: llguidance::Matcher,
    tokens_since_mask: usize,
    recovery: Option<Recovery>,
}

#[derive(Clone)]
struct Recovery {
    factory: Arc<ParserFactory>,
    source: Arc<str>,
    tokens: Vec<u32>,
}

impl Matcher {
    /// Compiles Lark source. This needs a deep stack.
    pub fn new(factory: &Arc<ParserFactory>, source: &str) -> Result<Self> {
        let (inner, source) = fallback::compile(source, |it| Ok((start(factory, &it)?, it)))?;
        let recovery = fallback::can_widen(&source).then(|| Recovery {
            factory: factory.clone(),
            source: source.into(),
            tokens: Vec::new(),
        });
        Ok(Self {
            inner,
            tokens_since_mask: 0,
            recovery,
        })
    }

    /// A copy for work that may never be needed, which is not worth a recovery.
    pub fn trial(&self) -> Self {
        Self {
            inner: self.inner.clone(),
            tokens_since_mask: 0,
            recovery: None,
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.inner.is_stopped()
    }

    pub fn is_accepting(&mut self) -> Result<bool> {
        self.run(|it| it.is_accepting()).map_err(failed)
    }

    pub fn allows(&mut self, token: u32) -> bool {
        if self.is_stopped() {
            let env = self.inner.tok_env();
            return env.is_ok_and(|env| env.tok_trie().eos_tokens().contains(&token));
        }
        matches!(self.run(|it| it.validate_tokens(&[token])), Ok(1))
    }

    pub fn mask(&mut self) -> Result<SimpleVob> {
        self.tokens_since_mask = 0;
        self.run(|it| it.compute_mask_or_eos()).map_err(failed)
    }

    pub fn consume(&mut self, token: u32) -> Result<()> {
        self.run(|it| it.consume_token(token)).map_err(failed)?;
        self.record(&[token]);
        self.tokens_since_mask += 1;
        if self.tokens_since_mask == REFUEL_TOKENS {
            // A copy shares the lexer, and its failure does not stop this matcher.
            _ = self.trial().mask();
            self.tokens_since_mask = 0;
        }
        Ok(())
    }

    /// Advances past the tokens that the grammar forces, and returns them.
    pub fn consume_forced(&mut self) -> Vec<u32> {
        let tokens = self.run(|it| it.consume_ff_tokens());
        self.record(&tokens);
        tokens
    }

    fn record(&mut self, tokens: &[u32]) {
        if let Some(recovery) = &mut self.recovery {
            recovery.tokens.extend(tokens);
        }
    }

    fn run<T>(&mut self, step: impl Fn(&mut llguidance::Matcher) -> T) -> T {
        loop {
            let outcome = step(&mut self.inner);
            let recovery = self.recovery.as_mut().filter(|_| self.inner.is_error());
            match recovery.and_then(Recovery::widen) {
                Some(wider) => self.inner = wider,
                None => return outcome,
            }
        }
    }
}

impl Recovery {
    fn widen(&mut self) -> Option<llguidance::Matcher> {
        loop {
            self.source = fallback::widen(&self.source)?.into();
            if let Ok(Ok(mut wider)) = on_deep_stack(|| start(&self.factory, &self.source))
                && wider.consume_tokens(&self.tokens).is_ok()
            {
                return Some(wider);
            }
        }
    }
}

fn start(factory: &ParserFactory, source: &str) -> Result<llguidance::Matcher> {
    let parser = factory.create_parser(TopLevelGrammar::from_lark(source.into()));
    Ok(llguidance::Matcher::new(Ok(parser.map_err(unusable)?)))
}

fn unusable(error: impl ToString) -> Error {
    let cause = cause(&error.to_string());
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
