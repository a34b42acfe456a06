//! The inner kernel of attention: a few queries against one page, with an online softmax.

use std::ops::Range;

use kiln_ir::PAGE;

use super::products::Sums;
use crate::cache::Head;
use crate::simd::{Floats, MAX_LANES, Simd, math};

/// The highest score before any is seen. It is finite so that subtracting it from itself gives 0.
const NO_SCORE: f32 = -1e30;

/// A softmax in progress is a row of numbers: the weighted sum of the values so far, padded, then
/// the highest score and the sum of the weights, in a vector's worth of room.
#[derive(Clone, Copy)]
pub struct Partial {
    /// The padded length of a value.
    pub values: usize,
}

impl Partial {
    pub fn len(self) -> usize {
        self.values + MAX_LANES
    }

    pub fn clear(self, rows: &mut [f32]) {
        rows.fill(0.0);
        rows.chunks_exact_mut(self.len())
            .for_each(|row| row[self.values] = NO_SCORE);
    }

    /// Adds `parts` to `totals`, row by row. Adding one that has seen nothing changes no bit.
    #[inline(always)]
    pub fn merge(self, totals: &mut [f32], parts: &[f32]) {
        let at = self.values;
        for (total, part) in totals
            .chunks_exact_mut(self.len())
            .zip(parts.chunks_exact(self.len()))
        {
            let highest = total[at].max(part[at]);
            let (old, new) = ((total[at] - highest).exp(), (part[at] - highest).exp());
            for (total, part) in total.iter_mut().zip(part) {
                *total = *total * old + part * new;
            }
            total[at] = highest;
        }
    }

    #[inline(always)]
    pub fn finish(self, row: &[f32], sink: Option<f32>, out: &mut [f32]) {
        let (highest, weights) = (row[self.values], row[self.values + 1]);
        let scale = 1.0 / (weights + sink.map_or(0.0, |sink| (sink - highest).exp()));
        for (out, sum) in out.iter_mut().zip(row) {
            *out = sum * scale;
        }
    }
}

/// One head's part of a page of the caches.
pub struct Page<'a> {
    pub first_position: usize,
    pub keys: Head<'a>,
    pub values: Head<'a>,
    pub next_keys: &'a [u8],
}

/// Queries, already scaled, with the positions that each sees.
pub struct Queries<'a> {
    pub numbers: &'a [f32],
    pub seen: &'a [Range<usize>],
    pub dim: usize,
    pub soft_cap: Option<f32>,
    pub partial: Partial,
}

pub fn attend<S: Simd>(s: S, queries: &Queries, page: &Page, partials: &mut [f32]) {
    if const { S::ROOMY } {
        in_tiles::<S, 4>(s, queries, page, partials);
    } else {
        in_tiles::<S, 2>(s, queries, page, partials);
    }
}

fn in_tiles<S: Simd, const C: usize>(s: S, queries: &Queries, page: &Page, partials: &mut [f32]) {
    let mut first = 0;
    while first < queries.seen.len() {
        first += match queries.seen.len() - first {
            6.. => rows::<S, 6, C>(s, queries, first, page, partials),
            4.. => rows::<S, 4, C>(s, queries, first, page, partials),
            3 => rows::<S, 3, 4>(s, queries, first, page, partials),
            2 => rows::<S, 2, 4>(s, queries, first, page, partials),
            _ => rows::<S, 1, 4>(s, queries, first, page, partials),
        };
    }
}

/// `R` queries from `first` on, in tiles of `C` vectors. Returns `R`.
fn rows<S: Simd, const R: usize, const C: usize>(
    s: S,
    queries: &Queries,
    first: usize,
    page: &Page,
    partials: &mut [f32],
) -> usize {
    let in_page = |at: usize| at.saturating_sub(page.first_position).min(PAGE);
    let seen: [_; R] = std::array::from_fn(|r| {
        let seen = &queries.seen[first + r];
        in_page(seen.start)..in_page(seen.end)
    });
    // Later queries see later positions.
    let any = seen[0].start..seen[R - 1].end;
    if any.is_empty() {
        return R;
    }
    let (dim, partial) = (queries.dim, queries.partial);
    let q: [_; R] = std::array::from_fn(|r| &queries.numbers[(first + r) * dim..][..dim]);
    let partials = &mut partials[first * partial.len()..][..R * partial.len()];

    s.vectorize(
        #[inline(always)]
        || {
            let mut scores = [[0.0; PAGE]; R];
            let mut sums = Sums {
                s,
                vectors: [[s.splat(0.0); C]; R],
                ahead: page.values.codes,
            };
            for at in (0..any.end).step_by(C * S::LANES) {
                sums.vectors = [[s.splat(0.0); C]; R];
                sums.add_scores(q, &page.keys, at);
                for (scores, vectors) in scores.iter_mut().zip(sums.vectors) {
                    store(s, vectors, &mut scores[at..]);
                }
            }
            for (r, row) in partials.chunks_exact_mut(partial.len()).enumerate() {
                weigh(s, &mut scores[r], seen[r].clone(), queries, row);
            }

            let weights: [_; R] = std::array::from_fn(|r| &scores[r][any.clone()]);
            let wide = partial.values - partial.values % (C * S::LANES);
            let (values, mut ahead) = ((&page.values, any.start), page.next_keys);
            for at in (0..wide).step_by(C * S::LANES) {
                mix::<S, R, C>(s, weights, values, &mut ahead, at, partials);
            }
            for at in (wide..partial.values).step_by(S::LANES) {
                mix::<S, R, 1>(s, weights, values, &mut ahead, at, partials);
            }
        },
    );
    R
}

/// Turns one query's scores into weights, and rescales its sums if one is the highest so far.
#[inline(always)]
fn weigh<S: Simd>(
    s: S,
    scores: &mut [f32; PAGE],
    seen: Range<usize>,
    queries: &Queries,
    row: &mut [f32],
) {
    if let Some(cap) = queries.soft_cap {
        for x in scores.chunks_exact_mut(S::LANES) {
            (s.splat(cap) * math::tanh(s, s.load(x) * s.splat(1.0 / cap))).store(x);
        }
    }
    if seen.len() < PAGE {
        for (at, score) in (0..).zip(scores.iter_mut()) {
            let is_seen = (seen.start as u32..seen.end as u32).contains(&at);
            *score = if is_seen { *score } else { f32::NEG_INFINITY };
        }
    }
    let at = queries.partial.values;
    let mut highest = s.splat(row[at]);
    for x in scores.chunks_exact(S::LANES) {
        highest = s.load(x).max(highest);
    }
    let highest = highest.greatest();
    if highest > row[at] {
        let fade = math::exp(s, s.splat(row[at] - highest));
        for x in row.chunks_exact_mut(S::LANES) {
            (s.load(x) * fade).store(x);
        }
        row[at] = highest;
    }
    let mut total = s.splat(0.0);
    for x in scores.chunks_exact_mut(S::LANES) {
        let weights = math::exp(s, s.load(x) - s.splat(highest));
        weights.store(x);
        total = total + weights;
    }
    row[at + 1] += total.sum();
}

/// Adds the weighted values to `C` vectors of each query's sums, from number `at` on.
#[inline(always)]
fn mix<S: Simd, const R: usize, const C: usize>(
    s: S,
    weights: [&[f32]; R],
    (values, first): (&Head, usize),
    ahead: &mut &[u8],
    at: usize,
    partials: &mut [f32],
) {
    let len = partials.len() / R;
    let mut sums = Sums {
        s,
        vectors: [[s.splat(0.0); C]; R],
        ahead,
    };
    for (r, vectors) in sums.vectors.iter_mut().enumerate() {
        for (c, vector) in vectors.iter_mut().enumerate() {
            *vector = s.load(&partials[r * len + at + c * S::LANES..]);
        }
    }
    sums.add_values(weights, values, first, at);
    for (r, vectors) in sums.vectors.into_iter().enumerate() {
        store(s, vectors, &mut partials[r * len + at..]);
    }
    *ahead = sums.ahead;
}

#[inline(always)]
fn store<S: Simd, const C: usize>(_: S, vectors: [S::F; C], to: &mut [f32]) {
    for (c, vector) in vectors.into_iter().enumerate() {
        vector.store(&mut to[c * S::LANES..]);
    }
}
