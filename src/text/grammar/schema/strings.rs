//! The keywords for strings.

use std::sync::Arc;

use llguidance::derivre::{RegexAst, RegexBuilder};
use serde_json::Value;

use super::formats;
use super::pattern::{Regex, Spelling, TOO_LARGE};
use super::reader::{Conjunction, Reader, TOO_COMPLEX};
use crate::grammar::members::Count;

/// The most work to find a text that fits several expressions, in the units of llguidance's lexer.
const MAX_SEARCH_COST: u64 = 50_000;
/// What such a search costs in the reader's fuel, if it ends and if it is given up.
const SEARCH_FUEL: [usize; 2] = [10, 4000];
/// One character of a JSON string, in the only spelling that [`Spelling::Json`] gives it.
pub const JSON_LETTER: &str = r#"[^"\\\x00-\x1f]|\\["\\bfnrt]|\\u00(0[0-7bef]|1[0-9a-f])"#;

#[derive(Clone, Default)]
pub struct StringSchema {
    pub patterns: Vec<Arc<Regex>>,
    /// The string must match none of these.
    pub excluded: Vec<Arc<Regex>>,
    pub length: Count,
}

impl StringSchema {
    pub fn is_plain(&self) -> bool {
        !self.has_patterns() && self.length == Count::default()
    }

    /// Whether it says what a string must be, and not only what it must not be.
    pub fn has_demands(&self) -> bool {
        !self.patterns.is_empty() || self.length != Count::default()
    }

    pub fn has_patterns(&self) -> bool {
        !self.patterns.is_empty() || !self.excluded.is_empty()
    }

    /// Whether every string of at least this length fits.
    pub fn fits_all_from(&self, length: u64) -> bool {
        !self.has_patterns() && self.length.max.is_none() && self.length.min <= length
    }

    pub fn fits(&self, text: &str) -> bool {
        self.length.contains(text.chars().count())
            && self.patterns.iter().all(|it| it.is_match(text))
            && !self.excluded.iter().any(|it| it.is_match(text))
    }

    /// The strings that fit both schemas.
    pub fn and(&self, other: &Self) -> Self {
        let mut both = self.clone();
        both.patterns.extend_from_slice(&other.patterns);
        both.excluded.extend_from_slice(&other.excluded);
        both.length.min = self.length.min.max(other.length.min);
        both.length.max = self.length.max.into_iter().chain(other.length.max).min();
        both
    }

    pub fn matching(&self, pattern: &Arc<Regex>) -> Self {
        let mut narrower = self.clone();
        narrower.patterns.push(pattern.clone());
        narrower
    }

    pub fn excluding(&self, pattern: &Arc<Regex>) -> Self {
        let mut narrower = self.clone();
        narrower.excluded.push(pattern.clone());
        narrower
    }

    /// Whether no string fits, or `None` if that takes too long to find out.
    pub fn is_empty(&self) -> Option<bool> {
        if !self.length.contains(self.length.min as usize) {
            return Some(true);
        }
        match (&self.patterns[..], &self.excluded[..]) {
            ([], []) => return Some(false),
            ([only], []) if self.length == Count::default() => {
                return Some(only.min_len().is_none());
            }
            _ => {}
        }
        let ast = |it: &Arc<Regex>| RegexAst::Regex(it.bare().into());
        let mut terms = Vec::from_iter(self.patterns.iter().map(ast));
        if terms.is_empty() || self.length != Count::default() {
            terms.push(RegexAst::Regex(format!("(?s:.){}", self.length.repeats())));
        }
        terms.extend(self.excluded.iter().map(|it| RegexAst::Not(ast(it).into())));
        let mut builder = RegexBuilder::new();
        let all = builder.mk(&RegexAst::And(terms)).ok()?;
        Some(
            builder
                .into_regex_limited(all, MAX_SEARCH_COST)
                .ok()?
                .always_empty(),
        )
    }

    /// A Lark expression, for use in a terminal, that matches the strings without any quotes.
    pub fn terminal(&self, spelling: Spelling) -> String {
        let mut terms = Vec::from_iter(self.patterns.iter().map(|it| it.terminal(spelling)));
        if terms.is_empty() || self.length != Count::default() {
            let letter = if spelling == Spelling::Json {
                JSON_LETTER
            } else {
                "(?s:.)"
            };
            terms.push(format!("/(?:{letter}){}/", self.length.repeats()));
        }
        format!("({}{})", terms.join(" & "), self.exclusions(spelling))
    }

    /// The terms to append to a terminal, so that it matches no excluded string.
    pub fn exclusions(&self, spelling: Spelling) -> String {
        let term = |it: &Arc<Regex>| format!(" & ~{}", it.terminal(spelling));
        self.excluded.iter().map(term).collect()
    }
}

impl<'a> Reader<'a> {
    pub fn string(&mut self, all: &Conjunction<'a>) -> Option<StringSchema> {
        let length = self.count(all, ["minLength", "maxLength"], Count::default())?;
        let mut patterns = Vec::new();
        for value in all.values("pattern") {
            match value.as_str() {
                Some(source) => patterns.extend(self.regex(source, value).map(|it| (value, it))),
                None => self.omit(value, "this must be a string"),
            }
        }
        for value in all.values("format") {
            match value.as_str().and_then(formats::regex) {
                Some(regex) => patterns.push((value, regex)),
                None => {
                    let name = kiln_base::quoted(value.as_str().unwrap_or(&value.to_string()));
                    let usual = formats::USUAL;
                    self.omit(
                        value,
                        format!("this must be one of {usual} or the like, not {name}"),
                    );
                }
            }
        }
        let mut string = StringSchema {
            length,
            ..StringSchema::default()
        };
        for (at, pattern) in patterns {
            let narrower = string.matching(&pattern);
            match self.is_empty(&narrower) {
                Some(false) => string = narrower,
                Some(true) if self.relaxes(at) => {}
                Some(true) => return None,
                None => self.omit(at, TOO_COMPLEX),
            }
        }
        Some(string)
    }

    /// Compiles a pattern, or passes over the value `at` if it cannot be enforced.
    pub fn regex(&mut self, source: &'a str, at: &Value) -> Option<Arc<Regex>> {
        if !self.spend(1) {
            return None;
        }
        if !self.regexes.contains_key(source) {
            let compiled = Regex::search(source).map(Arc::new);
            let is_given_up = compiled.as_ref().is_err_and(|it| it == TOO_LARGE);
            self.spend(SEARCH_FUEL[usize::from(is_given_up)]);
            self.regexes.insert(source, compiled);
        }
        let compiled = self.regexes[source].clone();
        compiled.map_err(|problem| self.omit(at, problem)).ok()
    }

    /// Does what [`StringSchema::is_empty`] does, at the cost of fuel.
    pub fn is_empty(&mut self, string: &StringSchema) -> Option<bool> {
        let expressions = string.patterns.iter().chain(&string.excluded);
        let bytes: usize = expressions.map(|it| it.bare().len()).sum();
        let answer = self.spend(bytes / 256).then(|| string.is_empty()).flatten();
        self.spend(SEARCH_FUEL[usize::from(answer.is_none())]);
        answer
    }
}
