//! Cuts text into the words inside which byte-level BPE merges.
//!
//! The published patterns use look-ahead, which needs a backtracking engine, and the one in the
//! `tokenizers` crate gives up on long runs. They use it for only two purposes, each of which is a
//! [`SplitRule`] here, so finite automata can do the rest in linear time.

use regex_automata::Input;
use regex_automata::meta::Regex;

/// One pass over the words so far. Each match becomes a word, as does the text between matches.
#[derive(Clone, Copy)]
pub enum SplitRule {
    Isolate(&'static str),
    /// The pattern followed by `|\s+(?!\S)|\s+`: a run of whitespace that nothing else matches
    /// leaves its last character to the next word.
    Words(&'static str),
    /// Each match is cut into threes, counting from its end.
    Thousands(&'static str),
}

pub struct Splitter(Vec<SplitPass>);

struct SplitPass {
    rule: SplitRule,
    regex: Regex,
}

impl Splitter {
    pub fn new(rules: &[SplitRule]) -> Self {
        Self(rules.iter().copied().map(SplitPass::new).collect())
    }

    pub fn split<'a>(&self, text: &'a str) -> Vec<&'a str> {
        self.0.iter().fold(vec![text], |words, pass| {
            let mut finer = Vec::with_capacity(words.len());
            for word in words {
                pass.split(word, &mut finer);
            }
            finer.retain(|word| !word.is_empty());
            finer
        })
    }
}

impl SplitPass {
    /// The index of the pattern that [`SplitRule::Words`] adds.
    const WHITESPACE: usize = 1;

    fn new(rule: SplitRule) -> Self {
        let regex = match rule {
            SplitRule::Isolate(pattern) | SplitRule::Thousands(pattern) => Regex::new(pattern),
            SplitRule::Words(pattern) => Regex::new_many(&[pattern, r"\s+"]),
        };
        let regex = regex.expect("the patterns are constants, and a test compiles them all");
        Self { rule, regex }
    }

    fn split<'a>(&self, text: &'a str, words: &mut Vec<&'a str>) {
        let mut done = 0;
        while let Some(found) = self.regex.search(&Input::new(text).range(done..)) {
            let mut word = &text[found.range()];
            if found.pattern().as_usize() == Self::WHITESPACE && found.end() < text.len() {
                let last = word.floor_char_boundary(word.len() - 1);
                word = if last > 0 { &word[..last] } else { word };
            }
            words.push(&text[done..found.start()]);
            done = found.start() + word.len();
            match self.rule {
                SplitRule::Thousands(_) => push_thousands(word, words),
                SplitRule::Isolate(_) | SplitRule::Words(_) => words.push(word),
            }
        }
        words.push(&text[done..]);
    }
}

fn push_thousands<'a>(mut digits: &'a str, words: &mut Vec<&'a str>) {
    let first = words.len();
    while let Some((start, _)) = digits.char_indices().nth_back(2) {
        words.push(&digits[start..]);
        digits = &digits[..start];
    }
    words.push(digits);
    words[first..].reverse();
}
