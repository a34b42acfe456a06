//! Prompt lookup decoding: the draft is what followed the longest earlier match of the context's
//! last tokens.

use std::collections::HashMap;
use std::iter::successors;

use super::acceptance::{AcceptanceRate, Costs, verdicts};
use crate::media::is_media;
use crate::prefix_cache::common_prefix;

/// Only this many of the latest occurrences of the last two tokens are compared.
const CANDIDATES: usize = 64;
/// Matches are classed by length. Each entry is a class's shortest match, and the prior acceptance
/// rate of its next token.
const CLASSES: [(usize, f64); 6] = [
    (2, 0.2),
    (3, 0.35),
    (4, 0.5),
    (6, 0.65),
    (10, 0.8),
    (20, 0.92),
];
const LONGEST_MATCH: usize = 32;

/// How often a guess holds, by the class of its match. All replies learn it together.
pub struct MatchRates([AcceptanceRate; CLASSES.len()]);

impl MatchRates {
    pub fn new() -> Self {
        Self(CLASSES.map(|(_, chance)| AcceptanceRate::new(chance)))
    }
}

/// The index of one reply's context.
#[derive(Default)]
pub struct Lookup {
    tokens: Vec<u32>,
    /// The position of the token that last followed a pair.
    latest: HashMap<[u32; 2], usize>,
    /// For each position, the one before it that followed the same pair.
    earlier: Vec<Option<usize>>,
    /// The last guess in full, and the length of its match. What is sampled shows whether it held
    /// even where it was not proposed.
    guess: (Vec<u32>, usize),
}

impl Lookup {
    pub fn propose(
        &mut self,
        tokens: &[u32],
        most: usize,
        rates: &MatchRates,
        costs: &Costs,
    ) -> Vec<u32> {
        self.index(tokens);
        self.guess = self
            .longest_match()
            .map_or_else(Default::default, |(at, len)| {
                // A match near the end runs into its own continuation.
                let following = tokens[at..].iter().cycle().take(most);
                (
                    following.copied().take_while(|&it| !is_media(it)).collect(),
                    len,
                )
            });
        let (guess, matched) = &self.guess;
        let chances = (0..guess.len()).map(|index| rates.0[class(matched + index)].get());
        guess[..costs.best_length(chances, 0.0)].to_vec()
    }

    pub fn learn(&mut self, sampled: &[u32], rates: &mut MatchRates) {
        let (guess, matched) = std::mem::take(&mut self.guess);
        for (len, verdict) in (matched..).zip(verdicts(&guess, sampled)) {
            rates.0[class(len)].add(verdict, 1.0);
        }
    }

    fn index(&mut self, tokens: &[u32]) {
        if common_prefix(&self.tokens, tokens) < self.tokens.len() {
            self.tokens.clear();
            self.latest.clear();
            self.earlier.clear();
        }
        for at in self.tokens.len()..tokens.len() {
            let pair = tokens[..at].last_chunk();
            (self.earlier).push(pair.and_then(|&pair| self.latest.insert(pair, at)));
            self.tokens.push(tokens[at]);
        }
    }

    /// Returns the position after the longest match, and its length. A tie goes to the latest.
    fn longest_match(&self) -> Option<(usize, usize)> {
        let latest = self.latest.get(self.tokens.last_chunk()?).copied();
        let candidates = successors(latest, |&at| self.earlier[at]).take(CANDIDATES);
        let measure = |at: usize| {
            let pairs = self.tokens[..at].iter().rev().zip(self.tokens.iter().rev());
            let matching = pairs.take(LONGEST_MATCH).take_while(|(a, b)| a == b);
            (at, matching.count())
        };
        candidates.map(measure).max_by_key(|&(at, len)| (len, at))
    }
}

fn class(matched: usize) -> usize {
    CLASSES[1..].partition_point(|&(shortest, _)| shortest <= matched)
}

#[test]
fn the_draft_is_what_followed_the_longest_match() {
    let (mut lookup, rates, always) = (Lookup::default(), MatchRates::new(), Costs::new(4, 1));
    let mut propose = |text: &[u32], most| lookup.propose(text, most, &rates, &always);
    let text = [7, 1, 2, 3, 4, 5, 6, 9, 1, 2, 8, 7, 1, 2];
    assert_eq!(propose(&text[..8], 4), [0; 0]);
    assert_eq!(propose(&text, 4), [3, 4, 5, 6]);
    assert_eq!(propose(&[1, 2, 1, 2], 3), [1, 2, 1]);
}
