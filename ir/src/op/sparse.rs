//! Sparse attention: an indexer picks a few blocks of positions for each query, and attention reads
//! only those. A block may also be pooled into one key, its *summary*, which a cache holds at the
//! block's last position.

use crate::{Value, Window};

/// Pools each column over blocks of `block` positions, weighted by the softmax of its gates. A
/// token's row is the pool of its block up to that token. The results are the rows and the slot.
#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    pub x: Value,
    /// As wide as `x`. Without gates and a bias, the pool is the mean.
    pub gates: Option<Value>,
    /// A row to add to the gates, for each place in a block.
    pub bias: Option<Value>,
    pub block: usize,
    /// Whether blocks overlap. The result is then half as wide as `x`, and pools the first halves
    /// of the previous block's rows together with the second halves of its own.
    pub overlaps: bool,
    pub slot: Value,
}

impl Pool {
    /// The state of one column of `x` is a running maximum, a sum of weights and a weighted sum.
    pub const COLUMN_STATE: usize = 3;
}

/// Picks the `top` blocks that score highest for each token, with ties going to the earlier one.
/// Each list of picks is in ascending order, and filled up with [`Self::NONE`].
#[derive(Clone, Debug, PartialEq)]
pub struct Indexer {
    pub q: Value,
    /// A cache with one head, which all the heads of `q` share.
    pub keys: Value,
    /// A number for each head, for [`Scoring::Lightning`]. By default all are 1.
    pub weights: Option<Value>,
    pub scoring: Scoring,
    pub block: usize,
    pub top: usize,
    /// This many of the last candidates outrank all the others.
    pub local: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    /// DeepSeek's lightning indexer. The candidates are the complete blocks, and a score is the
    /// weighted sum over the heads of `max(q · k, 0)`, with the key at the block's last position.
    Lightning,
    /// Each head makes a list of its own. The token's own block is a candidate too, and a score is
    /// the highest `q · k` in the block, up to the token's position.
    BlockMax,
}

impl Indexer {
    /// No block has this number, which is exact as an f32.
    pub const NONE: u32 = 1 << 31;
    pub const MAX_BLOCK: usize = 1024;

    /// The number of lists that it makes for a token, if the query has this many heads.
    pub fn lists(&self, heads: usize) -> usize {
        match self.scoring {
            Scoring::Lightning => 1,
            Scoring::BlockMax => heads,
        }
    }

    /// The number of blocks that the token at `position` picks from.
    pub fn candidates(&self, position: usize) -> usize {
        match self.scoring {
            Scoring::Lightning => (position + 1) / self.block,
            Scoring::BlockMax => position / self.block + 1,
        }
    }
}

/// Causal attention with one softmax over the keys of all its `sets`, which have the same heads. A
/// query that has no key gives zeros.
#[derive(Clone, Debug, PartialEq)]
pub struct SparseAttention {
    pub q: Value,
    pub sets: Vec<KeySet>,
    /// How much of each head of the values is used.
    pub value_dim: usize,
    pub scale: f32,
    /// See [`Attention::sinks`](crate::Attention::sinks).
    pub sinks: Option<Value>,
}

impl SparseAttention {
    pub const MAX_SETS: usize = 2;
}

/// Some of the positions of a KV cache. Without `picks`, they are the last position of every
/// complete block in the cache's window.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KeySet {
    pub keys: Value,
    pub values: Value,
    pub block: usize,
    /// The result of an [`Indexer`], with one list, or one for each KV head.
    pub picks: Option<Value>,
    /// Whether a picked block stands for all its positions, and not just for its last.
    pub whole_blocks: bool,
    /// Whether the positions after the last complete block join those that were picked.
    pub tail: bool,
}

/// The positions of a [`KeySet`] for one query, as a list with a few gaps.
#[derive(Clone, Copy)]
pub struct KeyList<'a> {
    set: &'a KeySet,
    position: usize,
    picks: Option<&'a [u32]>,
    first_block: usize,
    /// The number of entries before those of the tail.
    in_blocks: usize,
}

impl KeySet {
    /// The number of positions that one block stands for.
    pub fn block_keys(&self) -> usize {
        if self.whole_blocks { self.block } else { 1 }
    }

    /// `picks` is the list of the query's KV head, if the set has picks.
    pub fn list<'a>(
        &'a self,
        window: Window,
        position: usize,
        picks: Option<&'a [u32]>,
    ) -> KeyList<'a> {
        let first_block = window.behind(position).start / self.block;
        let blocks = match picks {
            Some(picks) => picks.len().min(position / self.block + 1),
            None => (position + 1) / self.block - first_block,
        };
        KeyList {
            set: self,
            position,
            picks,
            first_block,
            in_blocks: blocks * self.block_keys(),
        }
    }
}

impl KeyList<'_> {
    /// The number of entries, including the gaps.
    pub fn entries(&self) -> usize {
        self.in_blocks + usize::from(self.set.tail) * ((self.position + 1) % self.set.block)
    }

    /// The position of an entry, which is never after the query's, or `None` for a gap.
    #[inline]
    pub fn get(&self, entry: usize) -> Option<usize> {
        if let Some(back) = entry.checked_sub(self.in_blocks) {
            return self.position.checked_sub(back);
        }
        let (size, keys) = (self.set.block, self.set.block_keys());
        let block = match self.picks {
            Some(picks) => picks[entry / keys] as usize,
            None => self.first_block + entry / keys,
        };
        let at = (block.checked_mul(size)?).checked_add(size - keys + entry % keys)?;
        (at <= self.position).then_some(at)
    }
}
