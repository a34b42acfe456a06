//! The inner kernel of attention over an [int16 cache](crate::int16_cache): a tile of queries
//! against one page, with an online softmax.
//!
//! Queries and probabilities become int16 too, each row under a scale that gives it a fixed length.
//! By Cauchy-Schwarz no sum can then overflow, so both products stay in integers to their end.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use kiln_ir::PAGE;

use super::int16_products::Product;
use super::softmax::{KvPage, Queries, TILE_QUERIES, adjust_scores, mask};
use crate::int16::{self, ROUNDER};
use crate::int16_cache::{SCALE_BYTES, VALUE_BITS};
use crate::memory::CACHE_LINE;
use crate::simd::{Floats, Ints, MAX_LANES, Simd, math};

/// The length of a page's probabilities, less what rounding can add. A column of values is shorter
/// than `sqrt(PAGE) << VALUE_BITS`.
const PROBABILITIES_LENGTH: f32 = ((1 << (31 - VALUE_BITS)) / PAGE.isqrt() - PAGE.isqrt()) as f32;

/// Up to this many rows, as in decode, memory is the limit.
const FEW_ROWS: usize = 8;
/// For those, the last bytes of the values are prefetched during the softmax, to keep memory busy.
const SOFTMAX_BYTES: usize = 4096;

/// Rounds a query to words of two neighbouring codes, which are followed by its scale.
#[inline(always)]
pub fn round_query(query: &[f32], softmax_scale: f32, row: &mut [f32]) {
    let scale = int16::scale_of(query);
    let (factor, (codes, rest)) = (scale.recip(), row.split_at_mut(query.len() / 2));
    for (code, x) in bytemuck::cast_slice_mut(codes).iter_mut().zip(query) {
        *code = (x * factor + ROUNDER).to_bits() as i16;
    }
    rest[0] = scale * softmax_scale;
}

/// `scores` has room for a page of them for each query.
pub fn attend<S: Simd>(
    s: S,
    queries: &Queries,
    page: &KvPage,
    scores: &mut [f32],
    partials: &mut [f32],
) {
    let (count, dim, layout) = (queries.visible.len(), queries.dim, queries.layout);
    let end = page.clip(&queries.visible[count - 1]).end;
    let (mut factors, mut keeps) = ([0.0; TILE_QUERIES], [0.0; TILE_QUERIES]);
    for (factor, query) in factors.iter_mut().zip(queries.scaled.chunks_exact(dim)) {
        *factor = query[dim / 2];
    }
    Product {
        a: queries.scaled,
        a_stride: dim,
        depth: dim / 2,
        b: page.keys.codes,
        b_stride: PAGE,
        cols: PAGE,
        factors: &factors[..count],
        keeps: None,
        out: scores,
        out_stride: PAGE,
        next: page.values.codes,
        lead: (page.keys.codes.len())
            .saturating_sub(usize::from(count <= FEW_ROWS) * SOFTMAX_BYTES),
    }
    .run(s);
    let out = [&mut factors[..], &mut keeps];
    match count {
        ..=FEW_ROWS => softmax::<S, true>(s, queries, (page, end), scores, partials, out),
        _ => softmax::<S, false>(s, queries, (page, end), scores, partials, out),
    }
    Product {
        a: scores,
        a_stride: PAGE,
        depth: end.min(PAGE / 2),
        b: page.values.codes,
        b_stride: page.values.codes.len() / (2 * PAGE),
        cols: layout.values,
        factors: &factors[..count],
        keeps: Some(&keeps),
        out: partials,
        out_stride: layout.len(),
        next: page.next_keys,
        lead: page.values.codes.len(),
    }
    .run(s);
}

/// A page's scales. Those from `end` on are left over from another sequence, and become 0.
#[inline(always)]
fn widen<S: Simd>(s: S, scales: &[u8], end: usize) -> [f32; PAGE] {
    let mut floats = [0.0; PAGE];
    for at in (0..PAGE).step_by(S::LANES) {
        let bits = s.load_u16(&scales[2 * at..]).shift_left(16);
        bits.bits_as_floats().store(&mut floats[at..]);
    }
    if end < PAGE {
        floats[end..].fill(0.0);
    }
    floats
}

/// Replaces scores by words of probabilities, which include the values' scales. It updates each row's
/// running max and sum, and gives its `factor` and `keep`.
fn softmax<S: Simd, const PREFETCHES: bool>(
    s: S,
    queries: &Queries,
    (page, end): (&KvPage, usize),
    scores: &mut [f32],
    partials: &mut [f32],
    [factors, keeps]: [&mut [f32]; 2],
) {
    s.vectorize(
        #[inline(always)]
        || {
            for line in (0..SCALE_BYTES).step_by(CACHE_LINE) {
                (page.next_scales.iter()).for_each(|scales| s.prefetch(scales, line));
            }
            let scales = [
                widen(s, page.keys.scales, end),
                widen(s, page.values.scales, end),
            ];
            let count = queries.visible.len();
            for first in (0..count).step_by(S::LANES) {
                let rows = (queries, first..count.min(first + S::LANES));
                let out = [&mut factors[first..], &mut keeps[first..]];
                softmax_rows::<S, PREFETCHES>(s, rows, (page, &scales), scores, partials, out);
            }
        },
    );
}

/// Does that for no more rows than a vector has lanes.
#[inline(always)]
fn softmax_rows<S: Simd, const PREFETCHES: bool>(
    s: S,
    (queries, rows): (&Queries, Range<usize>),
    (page, [key_scales, value_scales]): (&KvPage, &[[f32; PAGE]; 2]),
    scores: &mut [f32],
    partials: &mut [f32],
    [factors, keeps]: [&mut [f32]; 2],
) {
    let scores = &mut scores.as_chunks_mut::<PAGE>().0[rows.clone()];
    let (first, len, at) = (rows.start, queries.layout.len(), queries.layout.values);
    let partials = &mut partials[rows.start * len..rows.end * len];
    let (mut old_max, mut old_sum) = ([0.0; MAX_LANES], [0.0; MAX_LANES]);
    for (r, partial) in partials.chunks_exact(len).enumerate() {
        (old_max[r], old_sum[r]) = (partial[at], partial[at + 1]);
    }

    let zeros = [s.splat(0.0); MAX_LANES];
    let (mut most, mut totals, mut squares) = (zeros, zeros, zeros);
    let is_plain = queries.soft_cap.is_none()
        && queries.bias.is_none()
        && page.clip(&queries.visible[rows.end - 1]).start == 0
        && page.clip(&queries.visible[rows.start]).end == PAGE;
    let mut key_scales = key_scales;
    if !is_plain {
        for (row, scores) in rows.zip(&mut *scores) {
            (scores.iter_mut().zip(key_scales)).for_each(|(score, scale)| *score *= scale);
            adjust_scores(s, scores, queries, row, page.first_position);
            mask(scores, page.clip(&queries.visible[row]));
        }
        key_scales = &[1.0; PAGE];
    }
    for (scores, most) in scores.iter().zip(&mut most) {
        *most = s.load(scores) * s.load(key_scales);
        for at in (S::LANES..PAGE).step_by(S::LANES) {
            *most = (s.load(&scores[at..]) * s.load(&key_scales[at..])).max(*most);
        }
    }
    let new_max = math::reduce_each::<S>(most, |a, b| a.max(b)).max(s.load(&old_max));
    let maxima = math::lanes::<S>(new_max);

    let values = page.values.codes;
    let lines = SOFTMAX_BYTES / CACHE_LINE / queries.visible.len();
    let ahead = values.len().saturating_sub(SOFTMAX_BYTES) + first * lines * CACHE_LINE;
    for (r, scores) in scores.iter_mut().enumerate().take(S::LANES) {
        if PREFETCHES {
            for line in r * lines..(r + 1) * lines {
                s.prefetch(values, ahead + line * CACHE_LINE);
            }
        }
        let (mut total, mut square) = (s.splat(0.0), s.splat(0.0));
        for at in (0..PAGE).step_by(S::LANES) {
            // A key's scale is a power of two, so fusing its product changes no bit.
            let (score, scale) = (s.load(&scores[at..]), s.load(&key_scales[at..]));
            let probabilities = rough_exp(s, score.mul_add(scale, s.splat(-maxima[r])));
            let weights = probabilities * s.load(&value_scales[at..]);
            weights.store(&mut scores[at..]);
            (total, square) = (total + probabilities, weights.mul_add(weights, square));
        }
        (totals[r], squares[r]) = (total, square);
    }
    let keep = math::exp(s, s.load(&old_max) - new_max);
    let total = math::reduce_each::<S>(totals, |a, b| a + b);
    let sums = math::lanes::<S>(s.load(&old_sum).mul_add(keep, total));
    // The small term stands in for squares that are too small for f32.
    let length = math::reduce_each::<S>(squares, |a, b| a + b).sqrt() + s.splat(1e-18);
    let inverses = math::lanes::<S>(s.splat(PROBABILITIES_LENGTH) / length);
    (length * s.splat(1.0 / PROBABILITIES_LENGTH)).store(factors);
    keep.store(keeps);

    for (r, (weights, partial)) in
        (scores.iter_mut().zip(partials.chunks_exact_mut(len))).enumerate()
    {
        (partial[at], partial[at + 1]) = (maxima[r], sums[r]);
        for at in (0..PAGE / 2).step_by(S::LANES) {
            let low = (s.load(&weights[at..]) * s.splat(inverses[r])).round();
            let high = (s.load(&weights[at + PAGE / 2..]) * s.splat(inverses[r])).round();
            let words = low | high.shift_left(16);
            words.bits_as_floats().store(&mut weights[at..]);
        }
    }
}

/// The exponential of a number up to 0, to 5e-6. It is exactly 0 below 2^-39, so that a masked score
/// adds nothing and no square is subnormal.
#[inline(always)]
fn rough_exp<S: Simd>(s: S, x: S::F) -> S::F {
    const RANGE: u32 = 40;
    /// The minimax polynomial for 2^x from -1/2 to 1/2, times the rest of the exponent's bias.
    const POWER: [f32; 5] = {
        let rest = (1u128 << (127 - RANGE)) as f32;
        let [a, b, c, d, e] = [
            9.570_102e-3,
            5.591_786e-2,
            0.240_247_45,
            0.693_121_8,
            0.999_999_3,
        ];
        [a * rest, b * rest, c * rest, d * rest, e * rest]
    };
    let biased = x.mul_add(s.splat(LOG2_E), s.splat(RANGE as f32));
    let biased = s.splat(0.0).max(biased);
    let exponent = biased.round();
    let fraction = biased - exponent.to_floats();
    math::polynomial(s, fraction, POWER) * exponent.shift_left(23).bits_as_floats()
}
