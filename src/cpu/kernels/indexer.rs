//! The indexer of sparse attention, in two phases: a score for every cached key, and the choice of
//! the best blocks.
//!
//! The keys are transposed, so a lane owns a key. In the first phase a work item is a few pages for
//! one token, and in the second one list of picks.

use kiln_ir::{self as ir, PAGE, Scoring, Value};

use super::products::add_outer_product;
use super::{Kernel, KernelLoader, StepContext, Work};
use crate::cache::CacheLayout;
use crate::memory::{Scratch, SharedSlice};
use crate::pool::ThreadPool;
use crate::simd::{Floats, Simd};

/// The tokens that go through the two phases together, which bounds the memory for their scores.
const BATCH: usize = 32;
/// The keys in a work item: a multiple of a page and of the widest tile.
const ITEM_KEYS: usize = 256;
/// The heads in a tile.
const HEADS: usize = 4;

pub struct IndexerKernel<S> {
    s: S,
    op: ir::Indexer,
    keys: CacheLayout,
    heads: usize,
    result: Value,
}

impl<S: Simd> IndexerKernel<S> {
    pub fn new(s: S, loader: &KernelLoader, op: &ir::Indexer, result: Value) -> Self {
        let keys = loader.model.state.layout(loader.graph, op.keys);
        Self {
            s,
            op: op.clone(),
            heads: loader.graph[op.q].width() / keys.dim,
            keys,
            result,
        }
    }

    /// The number of keys that a token scores, which are whole pages. It scores none while it can
    /// pick every block.
    fn scored_keys(&self, position: usize) -> usize {
        let has_choice = self.op.candidates(position) > self.op.top;
        usize::from(has_choice) * (position / PAGE + 1) * self.keys.entries()
    }

    /// Scores `C` vectors of keys from `first` on, which are `decoded` once for all the heads.
    /// `scores` has [`ITEM_KEYS`] for each list.
    #[inline(always)]
    fn score<const C: usize>(
        &self,
        cx: &StepContext,
        row: usize,
        first: usize,
        decoded: &mut [f32],
        scores: &mut [f32],
    ) {
        let (s, dim, entries) = (self.s, self.keys.dim, self.keys.entries());
        let ((sequence, position), q) = (cx.token(row), cx.values.row(self.op.q, row));
        let table = cx.step.page_table(sequence, self.keys.group);
        for c in 0..C {
            // Vectors past the token's own page repeat it, and their scores are never read.
            let key = first + c * S::LANES;
            let page = table[(key / entries).min(position / PAGE)] as usize;
            let page = cx.state.groups[self.keys.group].get(page);
            let halves = self.keys.head(page, 0).codes.chunks_exact(2 * entries);
            for (halves, out) in halves.zip(decoded.chunks_exact_mut(C * S::LANES)) {
                let keys = s.load_f16(&halves[2 * (key % entries)..]);
                keys.store(&mut out[c * S::LANES..]);
            }
        }
        let mut totals = [s.splat(0.0); C];
        for first_head in (0..self.heads).step_by(HEADS) {
            let mut queries: [&[f32]; HEADS] = [&[]; HEADS];
            for (head, query) in (first_head..).zip(&mut queries) {
                *query = &q[head.min(self.heads - 1) * dim..][..dim];
            }
            let mut sums = [[s.splat(0.0); C]; HEADS];
            for (element, keys) in (0..dim).zip(decoded.chunks_exact(C * S::LANES)) {
                let mut factors = [0.0; HEADS];
                for (factor, query) in factors.iter_mut().zip(queries) {
                    *factor = query[element];
                }
                add_outer_product(s, &factors, keys, &mut sums);
            }
            for (head, sums) in (first_head..self.heads).zip(sums) {
                let weight = self
                    .op
                    .weights
                    .map_or(1.0, |it| cx.values.row(it, row)[head]);
                for (c, (sum, total)) in sums.into_iter().zip(&mut totals).enumerate() {
                    match self.op.scoring {
                        Scoring::Lightning => {
                            *total = s.splat(0.0).max(sum).mul_add(s.splat(weight), *total)
                        }
                        Scoring::BlockMax => {
                            sum.store(&mut scores[head * ITEM_KEYS + c * S::LANES..])
                        }
                    }
                }
            }
        }
        if self.op.scoring == Scoring::Lightning {
            for (total, out) in totals.into_iter().zip(scores.chunks_exact_mut(S::LANES)) {
                total.store(out);
            }
        }
    }

    /// Scores the keys of one work item.
    #[inline(always)]
    fn score_item<const C: usize>(
        &self,
        cx: &StepContext,
        row: usize,
        item: usize,
        scratch: &mut Scratch,
        scores: &mut [f32],
    ) {
        let end = self
            .scored_keys(cx.token(row).1)
            .min((item + 1) * ITEM_KEYS);
        let [decoded] = scratch.split([self.keys.dim * C * S::LANES]);
        for first in (item * ITEM_KEYS..end).step_by(C * S::LANES) {
            self.score::<C>(cx, row, first, decoded, &mut scores[first % ITEM_KEYS..]);
        }
    }

    /// Makes one list of picks. `score` gives that of a key in the cache.
    fn pick(
        &self,
        position: usize,
        score: impl Fn(usize) -> f32,
        scratch: &mut Scratch,
        picks: &mut [u32],
    ) {
        let (op, count) = (&self.op, self.op.candidates(position));
        picks.fill(ir::Indexer::NONE);
        if count <= op.top {
            return (picks.iter_mut().zip(0..count as u32)).for_each(|(pick, block)| *pick = block);
        }
        let (entries, shift) = (self.keys.entries(), self.keys.stride.ilog2());
        let at = |position: usize| score(position / PAGE * entries + ((position % PAGE) >> shift));
        let [ranks, sorted] = scratch.split([count; 2]);
        for (block, rank) in ranks.iter_mut().enumerate() {
            let (first, last) = (block * op.block, (block + 1) * op.block - 1);
            *rank = match op.scoring {
                _ if block + op.local >= count => u32::MAX,
                Scoring::Lightning => sort_key(at(last)),
                Scoring::BlockMax => sort_key(
                    (first..=last.min(position))
                        .map(at)
                        .fold(f32::MIN, f32::max),
                ),
            };
        }
        sorted.copy_from_slice(ranks);
        let (_, &mut least, better) = sorted.select_nth_unstable(count - op.top);
        let mut ties = 1 + better.iter().filter(|&&rank| rank == least).count();
        let is_picked = |&(_, &rank): &(u32, &u32)| {
            let is_tie = rank == least && ties > 0;
            ties -= usize::from(is_tie);
            rank > least || is_tie
        };
        let picked = (0..).zip(&*ranks).filter(is_picked);
        (picks.iter_mut().zip(picked)).for_each(|(pick, (block, _))| *pick = block);
    }
}

/// Maps a score to an integer that sorts in the same order.
fn sort_key(score: f32) -> u32 {
    match (score + 0.0).to_bits() {
        bits @ ..0x8000_0000 => bits | 0x8000_0000,
        bits => !bits,
    }
}

impl<S: Simd> Kernel for IndexerKernel<S> {
    fn run(&mut self, cx: &StepContext, pool: &mut ThreadPool, staging: &mut Scratch) {
        let (this, top, lists) = (&*self, self.op.top, self.op.lists(self.heads));
        let (result, item_len) = (cx.values.result(this.result), lists * ITEM_KEYS);
        for first in (0..cx.step.tokens.len()).step_by(BATCH) {
            let rows = BATCH.min(cx.step.tokens.len() - first);
            let keys = (first..first + rows).map(|row| this.scored_keys(cx.token(row).1));
            let items = keys.fold(0, usize::max).div_ceil(ITEM_KEYS);
            // Neighbouring items have the same keys, which so stay in a thread's cache.
            let [scores] = staging.split([items * rows * item_len]);
            let parts = SharedSlice::new(scores);
            pool.run(items * rows, &|item, scratch| {
                // SAFETY: each item has its own part.
                let scores = unsafe { parts.part(item * item_len, item_len) };
                let (row, item) = (first + item % rows, item / rows);
                this.s.vectorize(
                    #[inline(always)]
                    || match const { S::HAS_32_REGISTERS } {
                        true => this.score_item::<4>(cx, row, item, scratch, scores),
                        false => this.score_item::<2>(cx, row, item, scratch, scores),
                    },
                );
            });
            pool.run(rows * lists, &|item, scratch| {
                let score = |key: usize| {
                    scores[(key / ITEM_KEYS * rows * lists + item) * ITEM_KEYS + key % ITEM_KEYS]
                };
                // SAFETY: each item has its own list.
                let picks = unsafe { result.part((first * lists + item) * top, top) };
                this.pick(cx.token(first + item / lists).1, score, scratch, picks);
            });
        }
    }

    fn work(&self, cx: &StepContext) -> Work {
        let ends = cx
            .step
            .sequences
            .iter()
            .map(|it| self.scored_keys(it.end() - 1));
        let pairs = (0..cx.step.tokens.len()).map(|row| self.scored_keys(cx.token(row).1));
        Work {
            bytes: 2 * self.keys.dim * ends.sum::<usize>(),
            multiply_adds: self.heads * self.keys.dim * pairs.sum::<usize>(),
        }
    }
}
