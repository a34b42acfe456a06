//! Attention over the keys that a list names, at a cost that follows the length of the list.
//!
//! Each token has keys of its own, so what a key's load is shared by is the query heads of one KV
//! head, a *group*. For the scores a lane owns a head, and for the values an element, so nothing is
//! summed across lanes. As in dense attention, a list is cut into segments at fixed places, which
//! the threads divide among them if there are few groups, and the results are bit-identical either
//! way.

use kiln_ir::{self as ir, KeyList, Op, PAGE, Type, Value, Window};

use super::products::add_outer_product;
use super::softmax::{INITIAL_MAX, PartialLayout};
use super::{Kernel, KernelLoader, StepContext, Work, transpose};
use crate::cache::{CacheLayout, CacheRow};
use crate::memory::{Scratch, SharedSlice};
use crate::pool::ThreadPool;
use crate::simd::{Floats, MAX_LANES, Simd, math};

/// The entries in a segment, of whose values a tile's columns fit in L1 as f32.
const SEGMENT: usize = 128;
/// The keys in a tile of scores.
const KEYS: usize = 8;
/// The heads in a tile of the result.
const HEADS: usize = 4;
/// With fewer groups than this for each thread, the segments are divided among the threads.
const GROUPS_PER_THREAD: usize = 4;

pub struct SparseAttentionKernel<S> {
    s: S,
    op: ir::SparseAttention,
    result: Value,
    sets: Vec<CachedSet>,
    kv_heads: usize,
    dim: usize,
    gqa_group: usize,
    layout: PartialLayout,
}

struct CachedSet {
    set: ir::KeySet,
    keys: CacheLayout,
    values: CacheLayout,
    window: Window,
    /// The length of a list of picks.
    top: usize,
}

/// A token's row, and a KV head.
type Group = (usize, usize);

impl<S: Simd> SparseAttentionKernel<S> {
    pub fn new(s: S, loader: &KernelLoader, op: &ir::SparseAttention, result: Value) -> Self {
        let graph = loader.graph;
        let cached = |set: &ir::KeySet| CachedSet {
            set: *set,
            keys: loader.model.state.layout(graph, set.keys),
            values: loader.model.state.layout(graph, set.values),
            window: match graph[set.keys] {
                Type::Cache { window, .. } => window,
                _ => unreachable!("keys are a cache"),
            },
            top: match set.picks.map(|picks| graph.op_of(picks)) {
                Some(Op::Indexer(indexer)) => indexer.top,
                _ => 0,
            },
        };
        let sets: Vec<_> = op.sets.iter().map(cached).collect();
        let (kv_heads, dim) = (sets[0].keys.heads, sets[0].keys.dim);
        Self {
            s,
            op: op.clone(),
            result,
            sets,
            kv_heads,
            dim,
            gqa_group: graph[op.q].width() / (kv_heads * dim),
            layout: PartialLayout {
                values: op.value_dim.next_multiple_of(MAX_LANES),
            },
        }
    }

    fn list<'a>(
        &self,
        cx: &'a StepContext,
        cached: &'a CachedSet,
        (row, head): Group,
    ) -> KeyList<'a> {
        let picks = cached.set.picks.map(|picks| {
            let width = cx.values.width(picks);
            &cx.values.all(picks)[row * width + head * cached.top % width..][..cached.top]
        });
        cached.set.list(cached.window, cx.token(row).1, picks)
    }

    /// The set and the first entry of each of a group's segments.
    fn segments<'a>(
        &'a self,
        cx: &'a StepContext,
        group: Group,
    ) -> impl Iterator<Item = (&'a CachedSet, usize)> {
        self.sets.iter().flat_map(move |cached| {
            let starts = (0..self.list(cx, cached, group).entries()).step_by(SEGMENT);
            starts.map(move |first| (cached, first))
        })
    }

    /// The number of heads in a group, padded to whole vectors.
    fn lanes(&self) -> usize {
        self.gqa_group.next_multiple_of(S::LANES)
    }

    /// The number of floats of workspace that [`Self::segment`] needs.
    fn workspace(&self) -> usize {
        let decoded = KEYS * self.dim.next_multiple_of(MAX_LANES);
        SEGMENT * self.lanes() + decoded.max(SEGMENT * 4 * S::LANES)
    }

    /// Writes a group's scaled queries as `[element][head]`.
    fn transpose_queries(&self, cx: &StepContext, (row, head): Group, out: &mut [f32]) {
        let len = self.gqa_group * self.dim;
        let queries = &cx.values.row(self.op.q, row)[head * len..][..len];
        self.s.vectorize(
            #[inline(always)]
            || transpose::scaled(self.s, queries, self.dim, self.op.scale, out),
        );
    }

    /// Computes a group's partial results over one segment.
    fn segment(
        &self,
        cx: &StepContext,
        (group, (cached, first)): (Group, (&CachedSet, usize)),
        queries: &[f32],
        workspace: &mut [f32],
        partials: &mut [f32],
    ) {
        let (list, index) = (self.list(cx, cached, group), cached.keys.group);
        let table = cx.step.page_table(cx.token(group.0).0, index);
        let (mut keys, mut values) = ([CacheRow::EMPTY; SEGMENT], [CacheRow::EMPTY; SEGMENT]);
        let mut count = 0;
        for at in (first..list.entries().min(first + SEGMENT)).filter_map(|entry| list.get(entry)) {
            let page = cx.state.groups[index].get(table[at / PAGE] as usize);
            keys[count] = cached.keys.row(page, group.1, at % PAGE);
            values[count] = cached.values.row(page, group.1, at % PAGE);
            count += 1;
        }
        let (scores, decoded) = workspace.split_at_mut(SEGMENT * self.lanes());
        self.s.vectorize(
            #[inline(always)]
            || {
                self.scores(queries, [&keys[..count], &values[..count]], decoded, scores);
                let scores = &mut scores[..count * self.lanes()];
                self.softmax(scores, partials);
                match const { S::HAS_32_REGISTERS } {
                    true => self.weigh::<4>(scores, &values[..count], decoded, partials),
                    false => self.weigh::<2>(scores, &values[..count], decoded, partials),
                }
            },
        );
    }

    /// Writes the scores as `[key][head]`, and meanwhile prefetches the next keys and the values.
    #[inline(always)]
    fn scores(
        &self,
        queries: &[f32],
        [keys, values]: [&[CacheRow]; 2],
        decoded: &mut [f32],
        scores: &mut [f32],
    ) {
        let (lanes, stride) = (self.lanes(), self.dim.next_multiple_of(MAX_LANES));
        for first in (0..keys.len()).step_by(KEYS) {
            for (key, out) in (first..keys.len()).zip(decoded.chunks_exact_mut(stride).take(KEYS)) {
                keys.get(key + KEYS)
                    .unwrap_or(&CacheRow::EMPTY)
                    .prefetch(self.s);
                values[key].prefetch(self.s);
                keys[key].decode(self.s, 0, out);
            }
            let (scores, mut lane) = (&mut scores[first * lanes..], 0);
            while lane < lanes {
                lane += match S::HAS_32_REGISTERS && lanes - lane >= 2 * S::LANES {
                    true => self.score_tile::<2>(queries, decoded, lane, scores),
                    false => self.score_tile::<1>(queries, decoded, lane, scores),
                };
            }
        }
    }

    /// Scores [`KEYS`] keys for `C` vectors of heads from `lane` on, and returns how many heads
    /// those are.
    #[inline(always)]
    fn score_tile<const C: usize>(
        &self,
        queries: &[f32],
        decoded: &[f32],
        lane: usize,
        scores: &mut [f32],
    ) -> usize {
        let (s, lanes, dim) = (self.s, self.lanes(), self.dim);
        let mut keys: [&[f32]; KEYS] = [&[]; KEYS];
        for (index, key) in keys.iter_mut().enumerate() {
            *key = &decoded[index * dim.next_multiple_of(MAX_LANES)..][..dim];
        }
        let mut sums = [[s.splat(0.0); C]; KEYS];
        for (element, queries) in (0..dim).zip(queries.chunks_exact(lanes)) {
            let mut factors = [0.0; KEYS];
            for (factor, key) in factors.iter_mut().zip(keys) {
                *factor = key[element];
            }
            add_outer_product(s, &factors, &queries[lane..], &mut sums);
        }
        for (sums, scores) in sums.into_iter().zip(scores.chunks_exact_mut(lanes)) {
            for (c, sum) in sums.into_iter().enumerate() {
                sum.store(&mut scores[lane + c * S::LANES..]);
            }
        }
        C * S::LANES
    }

    /// Turns the scores into unnormalised probabilities, and starts each head's partial result.
    #[inline(always)]
    fn softmax(&self, scores: &mut [f32], partials: &mut [f32]) {
        let (s, lanes) = (self.s, self.lanes());
        for (vector, partials) in partials
            .chunks_mut(S::LANES * self.layout.len())
            .enumerate()
        {
            let (mut most, mut total) = (s.splat(INITIAL_MAX), s.splat(0.0));
            for scores in scores.chunks_exact(lanes) {
                most = s.load(&scores[vector * S::LANES..]).max(most);
            }
            for scores in scores.chunks_exact_mut(lanes) {
                let scores = &mut scores[vector * S::LANES..];
                let probabilities = math::exp(s, s.load(scores) - most);
                probabilities.store(scores);
                total = total + probabilities;
            }
            let mut terms = [[0.0; MAX_LANES]; 2];
            most.store(&mut terms[0]);
            total.store(&mut terms[1]);
            for (lane, row) in partials.chunks_exact_mut(self.layout.len()).enumerate() {
                let rest = &mut row[self.layout.values..];
                rest.fill(0.0);
                (rest[0], rest[1]) = (terms[0][lane], terms[1][lane]);
            }
        }
    }

    /// Writes each head's weighted sum of the values, `C` vectors at a time.
    #[inline(always)]
    fn weigh<const C: usize>(
        &self,
        probabilities: &[f32],
        values: &[CacheRow],
        decoded: &mut [f32],
        partials: &mut [f32],
    ) {
        let (s, len, width) = (self.s, self.layout.len(), C * S::LANES);
        for first in (0..self.layout.values).step_by(width) {
            let used = width.min(self.layout.values - first);
            for (value, out) in values.iter().zip(decoded.chunks_exact_mut(width)) {
                value.decode(s, first, &mut out[..used]);
            }
            for (tile, partials) in partials.chunks_mut(HEADS * len).enumerate() {
                let mut sums = [[s.splat(0.0); C]; HEADS];
                let keys = probabilities.chunks_exact(self.lanes());
                for (weights, value) in keys.zip(decoded.chunks_exact(width)) {
                    add_outer_product(s, &weights.as_chunks().0[tile], value, &mut sums);
                }
                for (sums, row) in sums.into_iter().zip(partials.chunks_exact_mut(len)) {
                    for (sum, out) in sums
                        .into_iter()
                        .zip(row[first..][..used].chunks_exact_mut(S::LANES))
                    {
                        sum.store(out);
                    }
                }
            }
        }
    }
}

impl<S: Simd> Kernel for SparseAttentionKernel<S> {
    fn run(&mut self, cx: &StepContext, pool: &mut ThreadPool, staging: &mut Scratch) {
        let (this, len) = (&*self, self.gqa_group * self.layout.len());
        let groups = cx.step.tokens.len() * this.kv_heads;
        let group = |index: usize| (index / this.kv_heads, index % this.kv_heads);
        let lens = [this.dim * this.lanes(), this.workspace(), len, len];

        // The most segments in a group, or 0 if each group goes to one thread.
        let splits = match groups < GROUPS_PER_THREAD * pool.threads() {
            true => (0..groups)
                .map(|index| this.segments(cx, group(index)).count())
                .fold(0, usize::max),
            false => 0,
        };
        let [parts] = staging.split([groups * splits * len]);
        let shared = SharedSlice::new(parts);
        // A few segments in a row share the transposing of the queries.
        let run = (groups * splits).div_ceil(2 * pool.threads()).max(1);
        let runs = splits.div_ceil(run);
        pool.run(groups * runs, &|item, scratch| {
            let ([queries, workspace, ..], own) = (scratch.split(lens), group(item / runs));
            this.transpose_queries(cx, own, queries);
            for (split, segment) in this
                .segments(cx, own)
                .enumerate()
                .skip(item % runs * run)
                .take(run)
            {
                // SAFETY: each item has its own segments.
                let part = unsafe { shared.part((item / runs * splits + split) * len, len) };
                this.segment(cx, (own, segment), queries, workspace, part);
            }
        });

        let (result, dim) = (cx.values.result(this.result), this.op.value_dim);
        pool.run(groups, &|item, scratch| {
            let ([queries, workspace, totals, part], own) = (scratch.split(lens), group(item));
            this.layout.clear(totals);
            if splits == 0 {
                this.transpose_queries(cx, own, queries);
            }
            for (split, segment) in this.segments(cx, own).enumerate() {
                let part = match splits {
                    0 => {
                        this.segment(cx, (own, segment), queries, workspace, part);
                        &*part
                    }
                    _ => &parts[(item * splits + split) * len..],
                };
                this.s.vectorize(
                    #[inline(always)]
                    || this.layout.merge(totals, part),
                );
            }
            for (index, total) in totals.chunks_exact_mut(this.layout.len()).enumerate() {
                let sink =
                    (this.op.sinks).map(|it| cx.values.row(it, 0)[own.1 * this.gqa_group + index]);
                // The sum is at least 1 unless there was no key, and then the result is 0.
                total[this.layout.values + 1] += f32::MIN_POSITIVE;
                // SAFETY: each item has its own heads of its own row.
                let out = unsafe { result.part((item * this.gqa_group + index) * dim, dim) };
                this.layout.finish(total, sink, out);
            }
        });
    }

    fn work(&self, cx: &StepContext) -> Work {
        let mut work = Work::default();
        for cached in &self.sets {
            let lists = (0..cx.step.tokens.len()).map(|row| self.list(cx, cached, (row, 0)));
            let keys = self.kv_heads * lists.map(|list| list.entries()).sum::<usize>();
            work.bytes += keys * cached.keys.ty.bytes(self.dim);
            if cached.set.keys != cached.set.values {
                work.bytes += keys * cached.values.ty.bytes(cached.values.dim);
            }
            work.multiply_adds += keys * self.gqa_group * (self.dim + self.op.value_dim);
        }
        work
    }
}
