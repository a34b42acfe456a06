//! The input of one forward pass.

use std::ops::Range;

use crate::Bounds;

/// The positions in a page of a cache.
pub const PAGE: usize = 64;

/// The next tokens of some sequences. Their lengths are data here, and never a shape.
#[derive(Clone, Debug, Default)]
pub struct Step {
    /// The tokens of each sequence in turn.
    pub tokens: Vec<u32>,
    pub sequences: Vec<Sequence>,
    /// The indices, in `tokens`, of those whose result is wanted.
    pub outputs: Vec<u32>,
    /// The parts of `tokens` that are the second of a pair of texts.
    pub second_texts: Vec<Range<usize>>,
    /// Every page table of this step, one after another.
    pub pages: Vec<u32>,
}

#[derive(Clone, Debug)]
pub struct Sequence {
    /// Its part of [`Step::tokens`]: never empty.
    pub rows: Range<usize>,
    /// The position of its first token here. At 0, its recurrent state counts as all zeros.
    pub position: usize,
    /// Which slot of each recurrent state is its own.
    pub slot: usize,
    /// Where its page tables start in [`Step::pages`]: see [`Step::page_table`].
    pub tables: usize,
}

impl Sequence {
    /// Its length once the step is done.
    pub fn end(&self) -> usize {
        self.position + self.rows.len()
    }

    /// The row and the position of each token.
    pub fn tokens(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        self.rows.clone().zip(self.position..)
    }
}

impl Step {
    /// The start of one sequence, in the first slot and the first pages of each of `groups`, with
    /// the results of its last `outputs` tokens wanted.
    pub fn first(tokens: Vec<u32>, outputs: usize, groups: usize) -> Self {
        let len = tokens.len();
        Self {
            tokens,
            sequences: vec![Sequence {
                rows: 0..len,
                position: 0,
                slot: 0,
                tables: 0,
            }],
            outputs: (len - outputs..len).map(|row| row as u32).collect(),
            second_texts: Vec::new(),
            pages: (0..groups)
                .flat_map(|_| 0..len.div_ceil(PAGE) as u32)
                .collect(),
        }
    }

    pub fn bounds(&self) -> Bounds {
        Bounds {
            tokens: self.tokens.len(),
            outputs: self.outputs.len(),
        }
    }

    /// The position of each token.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.sequences.iter().flat_map(|s| s.position..s.end())
    }

    /// The [`Input::Segments`](crate::Input::Segments) of each token.
    pub fn segments(&self) -> impl Iterator<Item = u32> {
        let is_second = |row| self.second_texts.iter().any(|rows| rows.contains(&row));
        (0..self.tokens.len()).map(move |row| is_second(row).into())
    }

    /// The page that holds each [`PAGE`] positions of `sequence`, in the caches of one of
    /// [`Graph::cache_groups`](crate::Graph::cache_groups). An entry that lies wholly before the
    /// group's window is meaningless.
    pub fn page_table(&self, sequence: &Sequence, group: usize) -> &[u32] {
        let len = sequence.end().div_ceil(PAGE);
        &self.pages[sequence.tables + group * len..][..len]
    }
}
