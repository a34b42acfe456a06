//! Flash attention over the paged cache.
//!
//! A *bundle* is some queries of one sequence that share a head of the cache, so each page is read
//! once for all of them. The cache is cut into segments at fixed positions; each gets a softmax of
//! its own, and they are merged in order. With many bundles one thread does all of that. With few,
//! as in decode, the segments are shared out, and the bits are the same.

use std::ops::Range;

use kiln_ir::{self as ir, PAGE, Sequence, Type, Value, Window};

use super::softmax::{self, Page, Partial, Queries};
use super::{Context, Kernel, Loader, Work};
use crate::cache::{CacheLayout, Head};
use crate::memory::{Scratch, Shared};
use crate::pool::Pool;
use crate::simd::{MAX_LANES, Simd};

const SEGMENT: usize = 8 * PAGE;
/// The most queries in a bundle: they and their sums fit in L1 beside a page.
const BUNDLE: usize = 48;
/// With fewer bundles than this for each thread, the segments are shared out.
const BUNDLES_PER_THREAD: usize = 4;

pub struct Attention<S> {
    s: S,
    op: ir::Attention,
    result: Value,
    keys: CacheLayout,
    values: CacheLayout,
    window: Window,
    /// The query heads for each head of the cache.
    sharing: usize,
    partial: Partial,
    bundles: Vec<Bundle>,
}

struct Bundle {
    sequence: usize,
    head: usize,
    /// Counted through the sequence's tokens, `sharing` for each.
    queries: Range<usize>,
    segments: Range<usize>,
    /// The segments of all the bundles before it.
    earlier_segments: usize,
}

impl<S: Simd> Attention<S> {
    pub fn new(s: S, loader: &Loader, op: &ir::Attention, result: Value) -> Self {
        let Type::Cache { heads, dim, window } = loader.graph[op.keys] else {
            unreachable!("keys are a cache")
        };
        Self {
            s,
            op: op.clone(),
            result,
            keys: loader.model.state.layout(loader.graph, op.keys),
            values: loader.model.state.layout(loader.graph, op.values),
            window,
            sharing: loader.graph[op.q].width() / (heads * dim),
            partial: Partial {
                values: op.value_dim.next_multiple_of(MAX_LANES),
            },
            bundles: Vec::new(),
        }
    }

    fn seen(&self, sequence: &Sequence, query: usize) -> Range<usize> {
        let position = sequence.position + query / self.sharing;
        match self.op.bidirectional {
            true => self.window.around(position, sequence.end()),
            false => self.window.behind(position),
        }
    }

    /// The row and the head of each of a bundle's queries.
    fn places(&self, cx: &Context, bundle: &Bundle) -> impl Iterator<Item = (usize, usize)> {
        let (first_row, sharing) = (cx.step.sequences[bundle.sequence].rows.start, self.sharing);
        let first_head = bundle.head * sharing;
        (bundle.queries.clone())
            .map(move |query| (first_row + query / sharing, first_head + query % sharing))
    }

    /// Returns the number of segments in all the bundles.
    fn make_bundles(&mut self, cx: &Context) -> usize {
        self.bundles.clear();
        let mut earlier_segments = 0;
        for (index, sequence) in cx.step.sequences.iter().enumerate() {
            let count = sequence.rows.len() * self.sharing;
            for head in 0..self.keys.heads {
                for first in (0..count).step_by(BUNDLE) {
                    let queries = first..count.min(first + BUNDLE);
                    let (start, end) = (
                        self.seen(sequence, first).start,
                        self.seen(sequence, queries.end - 1).end,
                    );
                    let segments = start / SEGMENT..end.div_ceil(SEGMENT);
                    self.bundles.push(Bundle {
                        sequence: index,
                        head,
                        queries,
                        segments: segments.clone(),
                        earlier_segments,
                    });
                    earlier_segments += segments.len();
                }
            }
        }
        earlier_segments
    }

    /// The numbers that `segment` needs to work in.
    fn workspace(&self, bundle: &Bundle) -> usize {
        let transposed = if self.values.is_keys {
            Head::transposed_bytes(self.values.ty, self.partial.values) / 4
        } else {
            0
        };
        bundle.queries.len() * self.keys.dim + transposed
    }

    /// Computes the bundle's softmax over one segment.
    fn segment(
        &self,
        cx: &Context,
        bundle: &Bundle,
        segment: usize,
        workspace: &mut [f32],
        partials: &mut [f32],
    ) {
        let (sequence, dim, count) = (
            &cx.step.sequences[bundle.sequence],
            self.keys.dim,
            bundle.queries.len(),
        );
        let (numbers, transposed) = workspace.split_at_mut(count * dim);
        let mut seen = [const { 0..0 }; BUNDLE];
        for (i, (row, head)) in self.places(cx, bundle).enumerate() {
            let q = &cx.values.row(self.op.q, row)[head * dim..][..dim];
            (numbers[i * dim..].iter_mut().zip(q)).for_each(|(out, q)| *out = q * self.op.scale);
            seen[i] = self.seen(sequence, bundle.queries.start + i);
        }
        let queries = Queries {
            numbers,
            seen: &seen[..count],
            dim,
            soft_cap: self.op.soft_cap,
            partial: self.partial,
        };

        self.partial.clear(partials);
        let (start, end) = (
            seen[0].start.max(segment * SEGMENT),
            seen[count - 1].end.min((segment + 1) * SEGMENT),
        );
        let table = cx.step.page_table(sequence, self.keys.group);
        let pages = &cx.state.groups[self.keys.group];
        let head = |cache: &CacheLayout, id: u32| cache.head(pages.get(id as usize), bundle.head);
        for index in start / PAGE..end.div_ceil(PAGE) {
            let id = table[index];
            let mut page = Page {
                first_position: index * PAGE,
                keys: head(&self.keys, id),
                values: head(&self.values, id),
                next_keys: head(&self.keys, *table.get(index + 1).unwrap_or(&id)).codes,
            };
            if self.values.is_keys {
                page.values = page.values.as_values(bytemuck::cast_slice_mut(transposed));
            }
            softmax::attend(self.s, &queries, &page, partials);
        }
    }

    fn merge(&self, totals: &mut [f32], parts: &[f32]) {
        self.s.vectorize(
            #[inline(always)]
            || self.partial.merge(totals, parts),
        );
    }

    /// # Safety
    /// No other thread may be finishing the same bundle.
    unsafe fn finish(&self, cx: &Context, bundle: &Bundle, totals: &[f32]) {
        let (result, dim) = (cx.values.result(self.result), self.op.value_dim);
        for ((row, head), total) in self
            .places(cx, bundle)
            .zip(totals.chunks_exact(self.partial.len()))
        {
            let sink = self.op.sinks.map(|sinks| cx.values.row(sinks, 0)[head]);
            // SAFETY: each head of each row is in one bundle.
            let out = unsafe { result.part(row * cx.values.width(self.result) + head * dim, dim) };
            self.partial.finish(total, sink, out);
        }
    }
}

impl<S: Simd> Kernel for Attention<S> {
    fn run(&mut self, cx: &Context, pool: &mut Pool, staging: &mut Scratch) {
        let segments = self.make_bundles(cx);
        let (this, bundles) = (&*self, &self.bundles);
        let len = |bundle: &Bundle| bundle.queries.len() * this.partial.len();

        let is_split =
            segments > bundles.len() && bundles.len() < BUNDLES_PER_THREAD * pool.threads();
        let stride = if is_split {
            bundles.iter().map(len).fold(0, usize::max)
        } else {
            0
        };
        let [parts] = staging.split([segments * stride]);
        if is_split {
            let parts = Shared::new(parts);
            pool.run(segments, &|item, scratch| {
                let bundle = &bundles[bundles.partition_point(|b| b.earlier_segments <= item) - 1];
                let segment = bundle.segments.start + item - bundle.earlier_segments;
                let [workspace] = scratch.split([this.workspace(bundle)]);
                // SAFETY: each item has its own part.
                let part = unsafe { parts.part(item * stride, len(bundle)) };
                this.segment(cx, bundle, segment, workspace, part);
            });
        }
        pool.run(bundles.len(), &|item, scratch| {
            let bundle = &bundles[item];
            let [totals, part, workspace] =
                scratch.split([len(bundle), len(bundle), this.workspace(bundle)]);
            this.partial.clear(totals);
            for (index, segment) in (bundle.earlier_segments..).zip(bundle.segments.clone()) {
                if is_split {
                    this.merge(totals, &parts[index * stride..]);
                } else {
                    this.segment(cx, bundle, segment, workspace, part);
                    this.merge(totals, part);
                }
            }
            // SAFETY: each item has its own bundle.
            unsafe { this.finish(cx, bundle, totals) };
        });
    }

    fn work(&self, cx: &Context) -> Work {
        let mut bytes = self.keys.ty.bytes(self.keys.dim);
        if self.op.keys != self.op.values {
            bytes += self.values.ty.bytes(self.values.dim);
        }
        let mut work = Work::default();
        for sequence in &cx.step.sequences {
            let seen = |token| self.seen(sequence, token * self.sharing);
            let pairs: usize = (0..sequence.rows.len()).map(|t| seen(t).len()).sum();
            work.bytes += (sequence.end() - seen(0).start) * self.keys.heads * bytes;
            work.multiply_adds +=
                pairs * self.keys.heads * self.sharing * (self.keys.dim + self.op.value_dim);
        }
        work
    }
}
