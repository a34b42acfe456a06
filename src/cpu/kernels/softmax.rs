//! The inner kernel of attention: a few queries against one page, with an online softmax.

use std::ops::Range;

use kiln_ir::{Attention, PAGE};

use super::products::Accumulators;
use crate::cache::CacheHead;
use crate::simd::{Floats, MAX_LANES, Simd, math};

/// The running max before any score is seen. It is finite so that subtracting it from itself gives
/// 0.
pub const INITIAL_MAX: f32 = -1e30;

/// The most queries in a tile, chosen so that they and their accumulators fit in L1 beside a page.
pub const TILE_QUERIES: usize = 48;

/// The layout of a softmax in progress, which is one row of floats. It starts with the weighted sum
/// of the values so far, padded. One more vector follows, with the running max and the running sum
/// of the probabilities.
#[derive(Clone, Copy)]
pub struct PartialLayout {
    /// The padded length of a value.
    pub values: usize,
}

impl PartialLayout {
    pub fn len(self) -> usize {
        self.values + MAX_LANES
    }

    pub fn clear(self, rows: &mut [f32]) {
        rows.fill(0.0);
        rows.chunks_exact_mut(self.len())
            .for_each(|row| row[self.values] = INITIAL_MAX);
    }

    /// Merges `parts` into `totals`, row by row. Merging one that has seen no position changes no
    /// bit.
    #[inline(always)]
    pub fn merge(self, totals: &mut [f32], parts: &[f32]) {
        let at = self.values;
        for (total, part) in totals
            .chunks_exact_mut(self.len())
            .zip(parts.chunks_exact(self.len()))
        {
            let running_max = total[at].max(part[at]);
            let lower = (-(total[at] - part[at]).abs()).exp();
            let (old, new) = if part[at] > total[at] {
                (lower, 1.0)
            } else {
                (1.0, lower)
            };
            for (total, part) in total.iter_mut().zip(part) {
                *total = *total * old + part * new;
            }
            total[at] = running_max;
        }
    }

    #[inline(always)]
    pub fn finish(self, row: &[f32], sink: Option<f32>, out: &mut [f32]) {
        let (running_max, running_sum) = (row[self.values], row[self.values + 1]);
        let scale = 1.0 / (running_sum + sink.map_or(0.0, |sink| (sink - running_max).exp()));
        for (out, sum) in out.iter_mut().zip(row) {
            *out = sum * scale;
        }
    }
}

/// One KV head's keys and values in one page.
pub struct KvPage<'a> {
    pub first_position: usize,
    pub keys: CacheHead<'a>,
    pub values: CacheHead<'a>,
    /// The next page's, to prefetch.
    pub next_keys: &'a [u8],
    pub next_scales: [&'a [u8]; 2],
}

impl KvPage<'_> {
    /// The part of the page that lies within some positions.
    #[inline(always)]
    pub fn clip(&self, positions: &Range<usize>) -> Range<usize> {
        let in_page = |at: usize| at.saturating_sub(self.first_position).min(PAGE);
        in_page(positions.start)..in_page(positions.end)
    }
}

/// Queries, with the positions that each attends to.
pub struct Queries<'a> {
    /// `dim` floats for each, which include the softmax scale. For an int16 cache they are
    /// [rounded](super::int16_attention::round_query).
    pub scaled: &'a [f32],
    pub visible: &'a [Range<usize>],
    pub dim: usize,
    pub soft_cap: Option<f32>,
    /// The head and the position of each.
    pub places: &'a [(usize, usize)],
    pub bias: Option<PositionBias<'a>>,
    pub layout: PartialLayout,
}

#[derive(Clone, Copy)]
pub enum PositionBias<'a> {
    /// Each head's slope.
    Alibi(&'a [f32]),
    /// The table of [`Attention::relative_bias`].
    Relative(&'a [f32]),
}

pub fn attend<S: Simd>(s: S, queries: &Queries, page: &KvPage, partials: &mut [f32]) {
    if const { S::HAS_32_REGISTERS } {
        attend_in_tiles::<S, 4>(s, queries, page, partials);
    } else {
        attend_in_tiles::<S, 2>(s, queries, page, partials);
    }
}

fn attend_in_tiles<S: Simd, const C: usize>(
    s: S,
    queries: &Queries,
    page: &KvPage,
    partials: &mut [f32],
) {
    let mut first = 0;
    while first < queries.visible.len() {
        first += match queries.visible.len() - first {
            6.. => rows::<S, 6, C>(s, queries, first, page, partials),
            4.. => rows::<S, 4, C>(s, queries, first, page, partials),
            3 => rows::<S, 3, 4>(s, queries, first, page, partials),
            2 => rows::<S, 2, 4>(s, queries, first, page, partials),
            _ => rows::<S, 1, 4>(s, queries, first, page, partials),
        };
    }
}

/// Attends with the `R` queries from `first` on, in tiles of `C` vectors. Returns `R`.
fn rows<S: Simd, const R: usize, const C: usize>(
    s: S,
    queries: &Queries,
    first: usize,
    page: &KvPage,
    partials: &mut [f32],
) -> usize {
    let visible: [_; R] = std::array::from_fn(|r| page.clip(&queries.visible[first + r]));
    // Windows move only forwards, so the first and last queries bound the positions of all.
    let any = visible[0].start..visible[R - 1].end;
    if any.is_empty() {
        return R;
    }
    let (dim, layout) = (queries.dim, queries.layout);
    let q: [_; R] = std::array::from_fn(|r| &queries.scaled[(first + r) * dim..][..dim]);
    let partials = &mut partials[first * layout.len()..][..R * layout.len()];

    s.vectorize(
        #[inline(always)]
        || {
            let mut scores = [[0.0; PAGE]; R];
            let mut sums = Accumulators {
                s,
                vectors: [[s.splat(0.0); C]; R],
                prefetch: page.values.codes,
            };
            for at in (0..any.end).step_by(C * S::LANES) {
                sums.vectors = [[s.splat(0.0); C]; R];
                sums.add_scores(q, &page.keys, at);
                for (scores, vectors) in scores.iter_mut().zip(sums.vectors) {
                    store(s, vectors, &mut scores[at..]);
                }
            }
            let is_plain = queries.soft_cap.is_none() && queries.bias.is_none();
            if !is_plain || visible[R - 1].start > 0 || visible[0].end < PAGE {
                for (r, scores) in scores.iter_mut().enumerate() {
                    adjust_scores(s, scores, queries, first + r, page.first_position);
                    mask(scores, visible[r].clone());
                }
            }
            online_softmax(s, &mut scores, layout, partials);

            let probabilities: [_; R] = std::array::from_fn(|r| &scores[r][any.clone()]);
            let wide = layout.values - layout.values % (C * S::LANES);
            let (values, mut prefetch) = ((&page.values, any.start), page.next_keys);
            for at in (0..wide).step_by(C * S::LANES) {
                accumulate_values::<S, R, C>(s, probabilities, values, &mut prefetch, at, partials);
            }
            let mut rest = wide;
            if const { C > 2 } && layout.values - rest >= 2 * S::LANES {
                accumulate_values::<S, R, 2>(
                    s,
                    probabilities,
                    values,
                    &mut prefetch,
                    rest,
                    partials,
                );
                rest += 2 * S::LANES;
            }
            for at in (rest..layout.values).step_by(S::LANES) {
                accumulate_values::<S, R, 1>(s, probabilities, values, &mut prefetch, at, partials);
            }
        },
    );
    R
}

/// Applies the soft cap and the bias to one query's scores, for the keys from `start` on.
#[inline(always)]
pub fn adjust_scores<S: Simd>(
    s: S,
    scores: &mut [f32; PAGE],
    queries: &Queries,
    query: usize,
    start: usize,
) {
    if let Some(cap) = queries.soft_cap {
        for x in scores.chunks_exact_mut(S::LANES) {
            (s.splat(cap) * math::tanh(s, s.load(x) * s.splat(1.0 / cap))).store(x);
        }
    }
    let Some(bias) = queries.bias else { return };
    let (head, position) = queries.places[query];
    match bias {
        PositionBias::Alibi(slopes) => {
            let (slope, position) = (slopes[head], position as f32 - start as f32);
            for (at, score) in (0i32..).zip(scores) {
                *score -= slope * (position - at as f32).abs();
            }
        }
        PositionBias::Relative(table) => {
            let heads = table.len() / Attention::BUCKETS;
            for (at, score) in (start..).zip(scores) {
                *score += table[Attention::bucket(position, at) * heads + head];
            }
        }
    }
}

#[inline(always)]
pub fn mask(scores: &mut [f32; PAGE], visible: Range<usize>) {
    for (at, score) in (0..).zip(scores) {
        let is_visible = (visible.start as u32..visible.end as u32).contains(&at);
        *score = if is_visible {
            *score
        } else {
            f32::NEG_INFINITY
        };
    }
}

/// Turns scores into unnormalised probabilities, and rescales a query's sums if its running max
/// rises. Each stage is a long chain of dependent steps, so it is done for all the queries in turn.
#[inline(always)]
fn online_softmax<S: Simd, const R: usize>(
    s: S,
    scores: &mut [[f32; PAGE]; R],
    layout: PartialLayout,
    partials: &mut [f32],
) {
    let (at, len) = (layout.values, layout.len());
    let (mut maxima, mut totals) = ([0.0; R], [s.splat(0.0); R]);
    for r in 0..R {
        let mut most = s.splat(partials[r * len + at]);
        for x in scores[r].chunks_exact(S::LANES) {
            most = s.load(x).max(most);
        }
        maxima[r] = most.reduce_max();
    }
    for r in 0..R {
        for x in scores[r].chunks_exact_mut(S::LANES) {
            let probabilities = math::exp(s, s.load(x) - s.splat(maxima[r]));
            probabilities.store(x);
            totals[r] = totals[r] + probabilities;
        }
    }
    let mut sums = [0.0; R];
    for r in 0..R {
        sums[r] = totals[r].sum();
    }
    for r in 0..R {
        let row = &mut partials[r * len..][..len];
        if maxima[r] > row[at] {
            let rescale = math::exp(s, s.splat(row[at] - maxima[r]));
            for x in row.chunks_exact_mut(S::LANES) {
                (s.load(x) * rescale).store(x);
            }
            row[at] = maxima[r];
        }
        row[at + 1] += sums[r];
    }
}

/// Adds the weighted values to `C` vectors of each query's sums, from element `at` on.
#[inline(always)]
fn accumulate_values<S: Simd, const R: usize, const C: usize>(
    s: S,
    probabilities: [&[f32]; R],
    (values, first): (&CacheHead, usize),
    prefetch: &mut &[u8],
    at: usize,
    partials: &mut [f32],
) {
    let len = partials.len() / R;
    let mut sums = Accumulators {
        s,
        vectors: [[s.splat(0.0); C]; R],
        prefetch,
    };
    for (r, vectors) in sums.vectors.iter_mut().enumerate() {
        for (c, vector) in vectors.iter_mut().enumerate() {
            *vector = s.load(&partials[r * len + at + c * S::LANES..]);
        }
    }
    sums.add_values(probabilities, values, first, at);
    for (r, vectors) in sums.vectors.into_iter().enumerate() {
        store(s, vectors, &mut partials[r * len + at..]);
    }
    *prefetch = sums.prefetch;
}

#[inline(always)]
fn store<S: Simd, const C: usize>(_: S, vectors: [S::F; C], to: &mut [f32]) {
    for (c, vector) in vectors.into_iter().enumerate() {
        vector.store(&mut to[c * S::LANES..]);
    }
}
