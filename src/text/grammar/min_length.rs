//! The minimum length of the text that each rule of a grammar matches.
//!
//! llguidance produces all the text that a grammar forces at once, within one step of the engine,
//! and has no separate limit for it. Forced text is never longer than the shortest way to complete
//! the grammar, so a limit on every rule's minimum length bounds it, and can be checked before
//! generation starts.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

pub const MAX_CHARS: u64 = 100_000;

/// One alternative of a rule.
#[derive(Clone, Default)]
pub struct Alternative {
    pub chars: u64,
    /// The rules that it refers to, and how often each must occur.
    pub references: Vec<(usize, u64)>,
}

impl Alternative {
    pub fn of_chars(chars: usize) -> Self {
        let (chars, references) = (chars as u64, Vec::new());
        Self { chars, references }
    }

    pub fn of_rule(rule: usize) -> Self {
        let (chars, references) = (0, vec![(rule, 1)]);
        Self { chars, references }
    }

    /// Appends `other`, `times` over.
    pub fn add(&mut self, other: Self, times: u64) {
        self.chars = (self.chars).saturating_add(other.chars.saturating_mul(times));
        let references = other.references.into_iter().filter(|_| times > 0);
        (self.references)
            .extend(references.map(|(rule, count)| (rule, count.saturating_mul(times))));
    }
}

/// Returns the fault if a minimum length is over the limit.
pub fn excess(chars: u64) -> Option<String> {
    (chars > MAX_CHARS).then(|| format!("needs more than {MAX_CHARS} characters"))
}

/// Looks in `used` for a rule that is too long or can never end, and returns the rule to blame and
/// its fault. Every rule must have at least one alternative.
pub fn fault(
    rules: &[Vec<Alternative>],
    mut used: impl Iterator<Item = usize>,
) -> Option<(usize, String)> {
    let lengths = lengths(rules);
    used.find_map(|mut rule| {
        if let Some(length) = lengths[rule] {
            return Some((rule, excess(length)?));
        }
        // Every endless rule refers to another, so following the references reaches one that
        // contains itself.
        let mut is_seen = vec![false; rules.len()];
        while !std::mem::replace(&mut is_seen[rule], true) {
            let mut references = rules[rule]
                .iter()
                .flat_map(|alternative| &alternative.references);
            rule = references.find(|need| lengths[need.0].is_none())?.0;
        }
        Some((rule, "always contains itself, so it can never end".into()))
    })
}

/// Computes each rule's minimum length with Knuth's generalisation of Dijkstra's algorithm (1977).
/// A rule that never ends has `None`.
pub fn lengths(rules: &[Vec<Alternative>]) -> Vec<Option<u64>> {
    let mut users = vec![Vec::new(); rules.len()];
    // For each alternative, this holds its rule, its length so far, and the number of its
    // references whose length is not yet known.
    let mut progress = Vec::new();
    let mut ready = BinaryHeap::new();
    for (rule, alternatives) in rules.iter().enumerate() {
        for alternative in alternatives {
            for &(needed, times) in &alternative.references {
                users[needed].push((progress.len(), times));
            }
            if alternative.references.is_empty() {
                ready.push(Reverse((alternative.chars, rule)));
            }
            progress.push((rule, alternative.chars, alternative.references.len()));
        }
    }
    let mut lengths = vec![None; rules.len()];
    while let Some(Reverse((length, rule))) = ready.pop() {
        lengths[rule].get_or_insert(length);
        for (alternative, times) in std::mem::take(&mut users[rule]) {
            let (user, chars, open) = &mut progress[alternative];
            (*chars, *open) = (
                chars.saturating_add(length.saturating_mul(times)),
                *open - 1,
            );
            ready.extend((*open == 0).then_some(Reverse((*chars, *user))));
        }
    }
    lengths
}
