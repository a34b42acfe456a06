//! The two matrix products of attention, queries by keys and probabilities by values, for `R`
//! queries and `C` vectors of one page. A quantised KV cache is dequantised as it is loaded.

use kiln_backend::CacheType;
use kiln_formats::quant::BLOCK;
use kiln_ir::PAGE;

use crate::cache::{CacheHead, CodeBits};
use crate::memory::CACHE_LINE;
use crate::simd::{Floats, Simd};

/// An `R` by `C` tile of sums that stays in registers.
pub struct Accumulators<'a, S: Simd, const R: usize, const C: usize> {
    pub s: S,
    pub vectors: [[S::F; C]; R],
    /// The memory that will be read next. It is prefetched at the rate at which the current page is
    /// read.
    pub prefetch: &'a [u8],
}

impl<S: Simd, const R: usize, const C: usize> Accumulators<'_, S, R, C> {
    /// Adds each query's dot products with the keys from position `at` of the page on.
    #[inline(always)]
    pub fn add_scores(&mut self, queries: [&[f32]; R], keys: &CacheHead, at: usize) {
        let (s, dim) = (self.s, queries[0].len());
        // A run is the rows of codes that share a scale and, in q4_0, the same nibble of each byte.
        let run = match keys.ty {
            CacheType::F16 => return self.add_f16(queries, keys.codes, 2 * PAGE, at),
            CacheType::Q8_0 => BLOCK,
            CacheType::Q4_0 => BLOCK / 2,
        };
        for first in (0..dim).step_by(run) {
            let (block, mut own, mut scales) = (first / BLOCK, queries, [s.splat(0.0); C]);
            for query in &mut own {
                *query = &query[first..dim.min(first + run)];
            }
            for (c, scale) in scales.iter_mut().enumerate() {
                *scale = s.load_f16(&keys.scales[2 * (block * PAGE + at + c * S::LANES)..]);
            }
            let (codes, field) = (
                &keys.codes[block * run * PAGE..],
                CodeBits::of(keys.ty, first),
            );
            self.add(
                own,
                (codes, PAGE, C * S::LANES * run / BLOCK),
                #[inline(always)]
                |_, row, c| field.load(s, &row[at..][..C * S::LANES][c * S::LANES..]) * scales[c],
            );
        }
    }

    /// Adds the values from position `first` on, weighted by `probabilities`. Only their elements
    /// from `at` on are read.
    #[inline(always)]
    pub fn add_values(
        &mut self,
        probabilities: [&[f32]; R],
        values: &CacheHead,
        first: usize,
        at: usize,
    ) {
        let (s, stride) = (self.s, values.codes.len() / PAGE);
        let codes = &values.codes[first * stride..];
        let run = match values.ty {
            CacheType::F16 => return self.add_f16(probabilities, codes, stride, at),
            CacheType::Q8_0 => BLOCK,
            CacheType::Q4_0 => BLOCK / 2,
        };
        let mut scales = [[0.0; PAGE]; C];
        let mut places = [(0, CodeBits::of(values.ty, 0)); C];
        for (c, (scales, place)) in scales.iter_mut().zip(&mut places).enumerate() {
            let col = at + c * S::LANES;
            *place = (col / BLOCK * run + col % run, CodeBits::of(values.ty, col));
            let halves = values.scales[2 * (col / BLOCK) * PAGE..].chunks_exact(2 * S::LANES);
            for (scales, halves) in scales.chunks_exact_mut(S::LANES).zip(halves) {
                s.load_f16(halves).store(scales);
            }
        }
        self.add(
            probabilities,
            (codes, stride, C * S::LANES * run / BLOCK),
            #[inline(always)]
            |k, row, c| {
                let (start, field) = places[c];
                field.load(s, &row[start..]) * s.splat(scales[c][(first + k) % PAGE])
            },
        );
    }

    #[inline(always)]
    fn add_f16(&mut self, a: [&[f32]; R], b: &[u8], stride: usize, at: usize) {
        let (s, bytes) = (self.s, 2 * C * S::LANES);
        self.add(
            a,
            (b, stride, bytes),
            #[inline(always)]
            |_, row, c| s.load_f16(&row[2 * at..][..bytes][2 * c * S::LANES..]),
        );
    }

    /// Adds `a[r][k] * load(k, row k of b, c)` for each `k` in turn. The loads read `bytes` of each
    /// row.
    #[inline(always)]
    fn add(
        &mut self,
        mut a: [&[f32]; R],
        (b, stride, bytes): (&[u8], usize, usize),
        load: impl Fn(usize, &[u8], usize) -> S::F,
    ) {
        // Equal lengths let the compiler drop the bounds checks from the loop.
        let (s, len) = (self.s, a[0].len());
        for a in &mut a {
            *a = &a[..len];
        }
        for (k, b) in (0..len).zip(b.chunks_exact(stride)) {
            for line in 0..(2 * C * S::LANES).div_ceil(CACHE_LINE) {
                s.prefetch(self.prefetch, k * bytes + line * CACHE_LINE);
            }
            // The shorter side of the tile is held in registers while the longer one streams past.
            if const { R < C } {
                let mut column = [s.splat(0.0); R];
                for (vector, a) in column.iter_mut().zip(a) {
                    *vector = s.splat(a[k]);
                }
                for c in 0..C {
                    let b = load(k, b, c);
                    for (sums, a) in self.vectors.iter_mut().zip(column) {
                        sums[c] = a.mul_add(b, sums[c]);
                    }
                }
                continue;
            }
            let mut row = [s.splat(0.0); C];
            for (c, vector) in row.iter_mut().enumerate() {
                *vector = load(k, b, c);
            }
            for (sums, a) in self.vectors.iter_mut().zip(a) {
                let a = s.splat(a[k]);
                for (sum, &b) in sums.iter_mut().zip(&row) {
                    *sum = a.mul_add(b, *sum);
                }
            }
        }
        self.prefetch = &self.prefetch[self.prefetch.len().min(len * bytes)..];
    }
}

/// Adds `column[r]` times vector `c` of `row` to each sum.
#[inline(always)]
pub fn add_outer_product<S: Simd, const R: usize, const C: usize>(
    s: S,
    column: &[f32; R],
    row: &[f32],
    sums: &mut [[S::F; C]; R],
) {
    let (row, mut vectors) = (&row[..C * S::LANES], [s.splat(0.0); C]);
    for (c, vector) in vectors.iter_mut().enumerate() {
        *vector = s.load(&row[c * S::LANES..]);
    }
    for (sums, &factor) in sums.iter_mut().zip(column) {
        for (sum, vector) in sums.iter_mut().zip(vectors) {
            *sum = vector.mul_add(s.splat(factor), *sum);
        }
    }
}
