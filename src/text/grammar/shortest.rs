//! The shortest text of each rule of a grammar.
//!
//! llguidance writes out all the text that a grammar forces in one go, within a step of the engine,
//! and has no limit for that alone. But forced text is never longer than the shortest way to the
//! end, so a limit on every rule's shortest text is one, and is known before anything runs.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

const MAX_LETTERS: u64 = 100_000;

/// One alternative of a rule.
#[derive(Clone, Default)]
pub struct Way {
    pub letters: u64,
    /// Rules, and how often each must occur.
    pub needs: Vec<(usize, u64)>,
}

impl Way {
    pub fn of_letters(letters: usize) -> Self {
        let (letters, needs) = (letters as u64, Vec::new());
        Self { letters, needs }
    }

    pub fn of_rule(rule: usize) -> Self {
        let (letters, needs) = (0, vec![(rule, 1)]);
        Self { letters, needs }
    }

    /// Appends `other`, `times` over.
    pub fn add(&mut self, other: Self, times: u64) {
        self.letters = (self.letters).saturating_add(other.letters.saturating_mul(times));
        let needs = other.needs.into_iter().filter(|_| times > 0);
        (self.needs).extend(needs.map(|(rule, count)| (rule, count.saturating_mul(times))));
    }
}

/// What is wrong with a shortest text of this length.
pub fn excess(letters: u64) -> Option<String> {
    (letters > MAX_LETTERS).then(|| format!("needs more than {MAX_LETTERS} characters"))
}

/// One of the rules in `used` that never ends or is too long, or the cause of that, and its fault.
/// Every rule has a way.
pub fn fault(rules: &[Vec<Way>], mut used: impl Iterator<Item = usize>) -> Option<(usize, String)> {
    let lengths = lengths(rules);
    used.find_map(|mut rule| {
        if let Some(length) = lengths[rule] {
            return Some((rule, excess(length)?));
        }
        // An endless rule needs another, so this comes round to one that needs itself.
        let mut is_seen = vec![false; rules.len()];
        while !std::mem::replace(&mut is_seen[rule], true) {
            let mut needs = rules[rule].iter().flat_map(|way| &way.needs);
            rule = needs.find(|need| lengths[need.0].is_none())?.0;
        }
        Some((rule, "always contains itself, so it can never end".into()))
    })
}

/// Knuth's generalisation of Dijkstra's algorithm (1977). `None` for a rule that never ends.
fn lengths(rules: &[Vec<Way>]) -> Vec<Option<u64>> {
    let mut users = vec![Vec::new(); rules.len()];
    // For each way: its rule, its letters so far, and how many of its needs are open.
    let mut ways = Vec::new();
    let mut ready = BinaryHeap::new();
    for (rule, alternatives) in rules.iter().enumerate() {
        for way in alternatives {
            for &(needed, times) in &way.needs {
                users[needed].push((ways.len(), times));
            }
            ready.extend(way.needs.is_empty().then_some(Reverse((way.letters, rule))));
            ways.push((rule, way.letters, way.needs.len()));
        }
    }
    let mut lengths = vec![None; rules.len()];
    while let Some(Reverse((length, rule))) = ready.pop() {
        lengths[rule].get_or_insert(length);
        for (way, times) in std::mem::take(&mut users[rule]) {
            let (user, letters, open) = &mut ways[way];
            (*letters, *open) = (
                letters.saturating_add(length.saturating_mul(times)),
                *open - 1,
            );
            ready.extend((*open == 0).then_some(Reverse((*letters, *user))));
        }
    }
    lengths
}
