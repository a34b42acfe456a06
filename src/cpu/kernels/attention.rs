//! FlashAttention over the paged KV cache.
//!
//! A *query tile* is some queries of one sequence that share a KV head, so that each page is read
//! once for all of them. The cache is cut into segments at fixed positions; each gets a softmax of
//! its own, and those are merged in order. With many tiles, one thread does all of that for a tile.
//! With few, as in decode, the segments are divided among the threads (split-KV). The results are
//! bit-identical either way.

use std::ops::Range;

use kiln_backend::CacheType;
use kiln_ir::{self as ir, PAGE, Sequence, Type, Value, Window};

use super::softmax::{self, KvPage, PartialLayout, PositionBias, Queries, TILE_QUERIES};
use super::{Kernel, KernelLoader, StepContext, Work, int16_attention, transpose};
use crate::cache::{CacheHead, CacheLayout};
use crate::memory::{Scratch, SharedSlice};
use crate::pool::ThreadPool;
use crate::simd::{MAX_LANES, Simd};

/// The positions in a segment. The first [`SHORT_SEGMENTS`] are half as long, so that a short
/// context has work for many threads too.
const SEGMENT: usize = 8 * PAGE;
const SHORT_SEGMENTS: usize = 8;
/// With fewer tiles than this for each thread, the segments are divided among the threads.
const TILES_PER_THREAD: usize = 4;

pub struct AttentionKernel<S> {
    s: S,
    op: ir::Attention,
    result: Value,
    keys: CacheLayout,
    values: CacheLayout,
    window: Window,
    /// The GQA group size: the number of query heads for each KV head.
    gqa_group: usize,
    /// ALiBi's slope for each query head, or none.
    slopes: Vec<f32>,
    layout: PartialLayout,
    tiles: Vec<QueryTile>,
}

struct QueryTile {
    sequence: usize,
    head: usize,
    /// Queries are numbered through the sequence's tokens, `gqa_group` to a token.
    queries: Range<usize>,
    segments: Range<usize>,
    /// The total number of segments in all the tiles before this one.
    segments_before: usize,
}

/// What a tile's queries attend to, and the head and position of each.
struct QueryPlaces {
    visible: [Range<usize>; TILE_QUERIES],
    places: [(usize, usize); TILE_QUERIES],
}

fn segment_start(segment: usize) -> usize {
    segment * SEGMENT - segment.min(SHORT_SEGMENTS) * (SEGMENT / 2)
}

fn segment_of(position: usize) -> usize {
    (position + position.min(segment_start(SHORT_SEGMENTS))) / SEGMENT
}

impl<S: Simd> AttentionKernel<S> {
    pub fn new(s: S, loader: &KernelLoader, op: &ir::Attention, result: Value) -> Self {
        let Type::Cache { heads, dim, window } = loader.graph[op.keys] else {
            unreachable!("keys are a cache")
        };
        let query_heads = loader.graph[op.q].width() / dim;
        Self {
            s,
            op: op.clone(),
            result,
            keys: loader.model.state.layout(loader.graph, op.keys),
            values: loader.model.state.layout(loader.graph, op.values),
            window,
            gqa_group: query_heads / heads,
            slopes: (0..query_heads)
                .filter_map(|head| op.alibi_slope(head, query_heads))
                .collect(),
            layout: PartialLayout {
                values: op.value_dim.next_multiple_of(MAX_LANES),
            },
            tiles: Vec::new(),
        }
    }

    /// The positions that a query attends to.
    fn visible(&self, cx: &StepContext, sequence: &Sequence, query: usize) -> Range<usize> {
        let token = query / self.gqa_group;
        let span = self.op.spans.map(|spans| {
            let span = &cx.values.all::<u32>(spans)[2 * (sequence.rows.start + token)..];
            span[0] as usize..span[1] as usize
        });
        (self.op).visible(self.window, sequence.position + token, sequence.end(), span)
    }

    /// The row and the query head of each of a tile's queries.
    fn rows_and_heads(
        &self,
        cx: &StepContext,
        tile: &QueryTile,
    ) -> impl Iterator<Item = (usize, usize)> {
        let (first_row, gqa_group) = (cx.step.sequences[tile.sequence].rows.start, self.gqa_group);
        let first_head = tile.head * gqa_group;
        (tile.queries.clone()).map(move |query| {
            (
                first_row + query / gqa_group,
                first_head + query % gqa_group,
            )
        })
    }

    /// Cuts the step's queries into tiles, and returns the number of segments in all of them.
    fn make_tiles(&mut self, cx: &StepContext) -> usize {
        self.tiles.clear();
        let mut segments_before = 0;
        for (index, sequence) in cx.step.sequences.iter().enumerate() {
            let count = sequence.rows.len() * self.gqa_group;
            for head in 0..self.keys.heads {
                for first in (0..count).step_by(TILE_QUERIES) {
                    let queries = first..count.min(first + TILE_QUERIES);
                    let (start, end) = (
                        self.visible(cx, sequence, first).start,
                        self.visible(cx, sequence, queries.end - 1).end,
                    );
                    let segments = segment_of(start)..segment_of(end.saturating_sub(1)) + 1;
                    self.tiles.push(QueryTile {
                        sequence: index,
                        head,
                        queries,
                        segments: segments.clone(),
                        segments_before,
                    });
                    segments_before += segments.len();
                }
            }
        }
        segments_before
    }

    /// The number of floats that [`Self::prepare`] writes, and the workspace of
    /// [`Self::segment`].
    fn workspace(&self, tile: &QueryTile) -> [usize; 2] {
        let rest = if self.keys.int16_scales.is_some() {
            tile.queries.len() * PAGE
        } else if self.values.is_keys {
            CacheHead::transposed_bytes(self.values.ty, self.layout.values) / 4
        } else {
            0
        };
        [tile.queries.len() * self.keys.dim, rest]
    }

    fn prepare(&self, cx: &StepContext, tile: &QueryTile, scaled: &mut [f32]) -> QueryPlaces {
        let (sequence, dim, scale) = (
            &cx.step.sequences[tile.sequence],
            self.keys.dim,
            self.op.scale,
        );
        let mut visible = [const { 0..0 }; TILE_QUERIES];
        let mut places = [(0, 0); TILE_QUERIES];
        for (i, (row, head)) in self.rows_and_heads(cx, tile).enumerate() {
            visible[i] = self.visible(cx, sequence, tile.queries.start + i);
            places[i] = (head, sequence.position + row - sequence.rows.start);
        }
        self.s.vectorize(
            #[inline(always)]
            || {
                let queries = self.rows_and_heads(cx, tile);
                for ((row, head), out) in queries.zip(scaled.chunks_exact_mut(dim)) {
                    let q = &cx.values.row(self.op.q, row)[head * dim..][..dim];
                    match self.keys.int16_scales {
                        Some(_) => int16_attention::round_query(q, scale, out),
                        None => (out.iter_mut().zip(q)).for_each(|(out, q)| *out = q * scale),
                    }
                }
            },
        );
        QueryPlaces { visible, places }
    }

    /// Computes the tile's partial results over one segment.
    fn segment(
        &self,
        cx: &StepContext,
        (tile, QueryPlaces { visible, places }): (&QueryTile, &QueryPlaces),
        segment: usize,
        (scaled, workspace): (&[f32], &mut [f32]),
        partials: &mut [f32],
    ) {
        let (sequence, dim, count) = (
            &cx.step.sequences[tile.sequence],
            self.keys.dim,
            tile.queries.len(),
        );
        let relative = (self.op.relative_bias).map(|bias| cx.values.row(bias, 0));
        let alibi = self.op.alibi.map(|_| PositionBias::Alibi(&self.slopes));
        let queries = Queries {
            scaled,
            visible: &visible[..count],
            dim,
            soft_cap: self.op.soft_cap,
            places: &places[..count],
            bias: relative.map(PositionBias::Relative).or(alibi),
            layout: self.layout,
        };

        self.layout.clear(partials);
        let (start, end) = (
            visible[0].start.max(segment_start(segment)),
            visible[count - 1].end.min(segment_start(segment + 1)),
        );
        let table = cx.step.page_table(sequence, self.keys.group);
        let pages = &cx.state.groups[self.keys.group];
        let heads = |index: usize| {
            let page = pages.get(table[index.min(table.len() - 1)] as usize);
            [&self.keys, &self.values].map(|cache| cache.head(page, tile.head))
        };
        let mut next = heads(start / PAGE);
        for index in start / PAGE..end.div_ceil(PAGE) {
            let [keys, values] = std::mem::replace(&mut next, heads(index + 1));
            let mut page = KvPage {
                first_position: index * PAGE,
                keys,
                values,
                next_keys: next[0].codes,
                next_scales: next.map(|head| head.scales),
            };
            if const { S::HAS_INT16_DOT } && self.keys.int16_scales.is_some() {
                int16_attention::attend(self.s, &queries, &page, workspace, partials);
                continue;
            }
            if self.values.is_keys && self.values.ty == CacheType::F16 {
                transpose::keys_to_values(self.s, page.values.codes, workspace);
                page.values.codes = bytemuck::cast_slice(workspace);
            } else if self.values.is_keys {
                page.values = page.values.transposed(bytemuck::cast_slice_mut(workspace));
            }
            softmax::attend(self.s, &queries, &page, partials);
        }
    }

    fn merge(&self, totals: &mut [f32], parts: &[f32]) {
        self.s.vectorize(
            #[inline(always)]
            || self.layout.merge(totals, parts),
        );
    }

    /// Normalises the tile's merged results and writes them out.
    ///
    /// # Safety
    /// No other thread may be finishing the same tile.
    unsafe fn finish(&self, cx: &StepContext, tile: &QueryTile, totals: &[f32]) {
        let (result, dim) = (cx.values.result(self.result), self.op.value_dim);
        for ((row, head), total) in self
            .rows_and_heads(cx, tile)
            .zip(totals.chunks_exact(self.layout.len()))
        {
            let sink = self.op.sinks.map(|sinks| cx.values.row(sinks, 0)[head]);
            // SAFETY: each head of each row belongs to one tile.
            let out = unsafe { result.part(row * cx.values.width(self.result) + head * dim, dim) };
            self.layout.finish(total, sink, out);
        }
    }
}

impl<S: Simd> Kernel for AttentionKernel<S> {
    fn run(&mut self, cx: &StepContext, pool: &mut ThreadPool, staging: &mut Scratch) {
        let segments = self.make_tiles(cx);
        let (this, tiles) = (&*self, &self.tiles);
        let len = |tile: &QueryTile| tile.queries.len() * this.layout.len();

        let is_split = segments > tiles.len() && tiles.len() < TILES_PER_THREAD * pool.threads();
        let stride = if is_split {
            tiles.iter().map(len).fold(0, usize::max)
        } else {
            0
        };
        let [parts] = staging.split([segments * stride]);
        if is_split {
            let parts = SharedSlice::new(parts);
            pool.run(segments, &|item, scratch| {
                let tile = &tiles[tiles.partition_point(|b| b.segments_before <= item) - 1];
                let segment = tile.segments.start + item - tile.segments_before;
                let [scaled, workspace] = scratch.split(this.workspace(tile));
                let places = this.prepare(cx, tile, scaled);
                // SAFETY: each item has its own part.
                let part = unsafe { parts.part(item * stride, len(tile)) };
                this.segment(cx, (tile, &places), segment, (scaled, workspace), part);
            });
        }
        pool.run(tiles.len(), &|item, scratch| {
            let tile = &tiles[item];
            let [scaled, workspace] = this.workspace(tile);
            let [totals, part, scaled, workspace] =
                scratch.split([len(tile), len(tile), scaled, workspace]);
            let places = (!is_split).then(|| this.prepare(cx, tile, scaled));
            this.layout.clear(totals);
            for (index, segment) in (tile.segments_before..).zip(tile.segments.clone()) {
                if let Some(places) = &places {
                    this.segment(cx, (tile, places), segment, (scaled, workspace), part);
                    this.merge(totals, part);
                } else {
                    this.merge(totals, &parts[index * stride..]);
                }
            }
            // SAFETY: each item has its own tile.
            unsafe { this.finish(cx, tile, totals) };
        });
    }

    fn work(&self, cx: &StepContext) -> Work {
        let mut bytes = self.keys.ty.bytes(self.keys.dim);
        if self.op.keys != self.op.values {
            bytes += self.values.ty.bytes(self.values.dim);
        }
        let mut work = Work::default();
        for sequence in &cx.step.sequences {
            let visible = |token| self.visible(cx, sequence, token * self.gqa_group);
            let pairs: usize = (0..sequence.rows.len()).map(|t| visible(t).len()).sum();
            work.bytes += (sequence.end() - visible(0).start) * self.keys.heads * bytes;
            work.multiply_adds +=
                pairs * self.keys.heads * self.gqa_group * (self.keys.dim + self.op.value_dim);
        }
        work
    }
}
