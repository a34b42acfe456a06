//! Top-p, a temperature and the draw on a whole row, with no sorting.
//!
//! The [draw](super::draw) is a race in which each token's time is its own, so the winner among the
//! nucleus is the winner among all tokens, if that one is in the nucleus. A single pass shows whether
//! it is. If not, no token that ranks below it is either, and the race is run again without them.

use super::candidates::by_logit_descending;
use super::draw::Race;
use super::prefilter::{self, total_weights};
use crate::sample::TokenLogit;

/// The tokens that share one bound on their weights.
const BLOCK: usize = 256;

#[derive(Clone, Copy)]
pub struct Nucleus {
    /// The mass of top-p.
    pub mass: f32,
    pub temperature: f32,
}

impl Nucleus {
    /// Whether a winner is in the nucleus at least half of the time. Above 1, a temperature moves
    /// any amount of weight out of it.
    pub fn is_quick(self) -> bool {
        self.temperature > 0.0 && (self.mass >= 1.0 || self.mass >= 0.5 && self.temperature <= 1.0)
    }

    /// Returns `None` if a logit is invalid, and `Some(None)` if every token is ruled out.
    pub fn draw(self, logits: &[f32], seed: u64, position: usize) -> Option<Option<u32>> {
        let (row, mut outside) = (Row::new(logits)?, None);
        loop {
            match self.winner(Race::new(seed, position), &row, outside) {
                Some(winner) if !self.contains(winner, &row) => outside = Some(winner),
                winner => return Some(winner.map(|it| it.token)),
            }
        }
    }

    /// The winner among the tokens that rank above `outside`.
    fn winner(self, mut race: Race, row: &Row, outside: Option<TokenLogit>) -> Option<TokenLogit> {
        let weight = |logit: f32| ((logit - row.highest) / self.temperature).exp();
        let floor = outside.map_or(f32::MIN, |it| it.logit);
        for (first, block, most) in row.blocks().filter(|&(.., most)| most >= floor) {
            let bar = race.bar(weight(most));
            for (token, &logit) in (first..).zip(block) {
                let own = TokenLogit { token, logit };
                if race.may_pass(token, bar)
                    && outside.is_none_or(|outside| by_logit_descending(&own, &outside).is_lt())
                {
                    race.enter(token, weight(logit));
                }
            }
        }
        let token = race.winner?;
        let logit = row.logits[token as usize];
        Some(TokenLogit { token, logit })
    }

    /// Whether the tokens that rank above this one fall short of the mass.
    fn contains(self, own: TokenLogit, row: &Row) -> bool {
        if self.mass >= 1.0 {
            return true;
        }
        let (mut total, mut above) = (0.0, 0.0);
        for (first, block, _) in row.blocks().filter(|&(.., most)| most >= own.logit) {
            // A tie goes to the lower id.
            let earlier = (own.token.saturating_sub(first) as usize).min(block.len());
            let (earlier, later) = block.split_at(earlier);
            for (part, bar) in [(earlier, own.logit.next_down()), (later, own.logit)] {
                let [all, over] = total_weights(part, row.highest, bar);
                (total, above) = (total + all, above + over);
            }
        }
        // The other blocks only add to the total, so they are needed only until it is large enough.
        let mut others = row.blocks().filter(|&(.., most)| most < own.logit);
        while above >= f64::from(self.mass) * total {
            let Some((_, block, most)) = others.next() else {
                return false;
            };
            total += total_weights(block, row.highest, most)[0];
        }
        true
    }
}

/// Logits, with the highest of each block and of all.
struct Row<'a> {
    logits: &'a [f32],
    maxima: Vec<f32>,
    highest: f32,
}

impl<'a> Row<'a> {
    fn new(logits: &'a [f32]) -> Option<Self> {
        let maxima = logits.chunks(BLOCK).map(prefilter::highest);
        let maxima: Vec<_> = maxima.collect::<Option<_>>()?;
        Some(Self {
            highest: prefilter::highest(&maxima)?,
            logits,
            maxima,
        })
    }

    /// Each block's first token, its logits, and the highest of those.
    fn blocks(&self) -> impl Iterator<Item = (u32, &[f32], f32)> {
        let blocks = (0..).step_by(BLOCK).zip(self.logits.chunks(BLOCK));
        (blocks.zip(&self.maxima)).map(|((first, block), &most)| (first, block, most))
    }
}
