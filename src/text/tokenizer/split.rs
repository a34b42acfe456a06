//! Cuts text into the words inside which byte-level BPE merges.
//!
//! The published patterns use look-ahead, which needs a backtracking engine, and the one in the
//! `tokenizers` crate gives up on long runs. They use it for only a few purposes, each of which is
//! a [`SplitRule`] here, so finite automata can do the rest in linear time.

use regex_automata::Input;
use regex_automata::meta::Regex;

/// One pass over the words so far. Each match becomes a word, as does the text between matches.
#[derive(Clone, Copy)]
pub enum SplitRule {
    Isolate(&'static str),
    /// The pattern followed by `|\s+(?!\S)|\s+`: a run of whitespace that nothing else matches
    /// leaves its last character to the next word.
    Words(&'static str),
    /// Like `Words`, and a run of whitespace is cut into powers of two, the longest first.
    WordsAndPowers(&'static str),
    /// The pattern followed by `| +(?!\S)`, so that single spaces stay inside a word.
    Phrases(&'static str),
    /// Each match is cut into threes, counting from its end.
    Thousands(&'static str),
    /// Each match is left out.
    Remove(&'static str),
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

    /// Passes on each word as it is found, so a long text takes no memory for its words.
    pub fn split<'a>(&self, text: &'a str, each: &mut dyn FnMut(&'a str)) {
        fn refine<'a>(passes: &[SplitPass], word: &'a str, each: &mut dyn FnMut(&'a str)) {
            match passes {
                _ if word.is_empty() => {}
                [] => each(word),
                [pass, later @ ..] => pass.split(word, &mut |part| refine(later, part, each)),
            }
        }
        refine(&self.0, text, each);
    }
}

impl SplitPass {
    /// The index of the pattern that a rule adds for whitespace.
    const WHITESPACE: usize = 1;

    fn new(rule: SplitRule) -> Self {
        use SplitRule::*;
        let regex = match rule {
            Isolate(pattern) | Thousands(pattern) | Remove(pattern) => Regex::new(pattern),
            Words(pattern) | WordsAndPowers(pattern) => Regex::new_many(&[pattern, r"\s+"]),
            Phrases(pattern) => Regex::new_many(&[pattern, " +"]),
        };
        let regex = regex.expect("the patterns are constants, and a test compiles them all");
        Self { rule, regex }
    }

    fn split<'a>(&self, text: &'a str, each: &mut impl FnMut(&'a str)) {
        let (mut done, mut searched) = (0, 0);
        while let Some(found) = self.regex.search(&Input::new(text).range(searched..)) {
            let mut word = &text[found.range()];
            let is_whitespace = found.pattern().as_usize() == Self::WHITESPACE;
            if is_whitespace && text[found.end()..].starts_with(|next: char| !next.is_whitespace())
            {
                match (word.floor_char_boundary(word.len() - 1), self.rule) {
                    (0, SplitRule::Phrases(_)) => {
                        searched = found.end();
                        continue;
                    }
                    (0, _) => {}
                    (last, _) => word = &word[..last],
                }
            }
            each(&text[done..found.start()]);
            done = found.start() + word.len();
            searched = done;
            match self.rule {
                SplitRule::Thousands(_) => split_thousands(word, each),
                SplitRule::WordsAndPowers(_) if is_whitespace => split_powers(word, each),
                SplitRule::Remove(_) => {}
                _ => each(word),
            }
        }
        each(&text[done..]);
    }
}

fn split_thousands<'a>(digits: &'a str, each: &mut impl FnMut(&'a str)) {
    let starts = digits.char_indices().map(|(start, _)| start);
    let mut done = 0;
    for end in starts.skip(digits.chars().count() % 3).step_by(3) {
        each(&digits[std::mem::replace(&mut done, end)..end]);
    }
    each(&digits[done..]);
}

fn split_powers<'a>(mut run: &'a str, each: &mut impl FnMut(&'a str)) {
    const LONGEST: usize = 512;
    while let Some(power) = run.chars().take(LONGEST).count().checked_ilog2() {
        let bytes = run.chars().take(1 << power).map(char::len_utf8).sum();
        let part;
        (part, run) = run.split_at(bytes);
        each(part);
    }
}
