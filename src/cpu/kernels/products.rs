//! The two products of attention, for `R` queries and `C` vectors of one page. A quantised cache is
//! turned back into floats as it is loaded.

use kiln_backend::CacheType;
use kiln_formats::quant::BLOCK;
use kiln_ir::PAGE;

use crate::cache::Head;
use crate::memory::CACHE_LINE;
use crate::simd::{Floats, Ints, Simd};

/// Sums in registers, and the memory that will be read once they are done with.
pub struct Sums<'a, S: Simd, const R: usize, const C: usize> {
    pub s: S,
    pub vectors: [[S::F; C]; R],
    /// It is requested at the pace at which the page in hand is read.
    pub ahead: &'a [u8],
}

impl<S: Simd, const R: usize, const C: usize> Sums<'_, S, R, C> {
    /// Adds each query's products with the keys from position `at` of the page on.
    #[inline(always)]
    pub fn add_scores(&mut self, queries: [&[f32]; R], keys: &Head, at: usize) {
        let (s, dim) = (self.s, queries[0].len());
        // The rows of codes that share a scale and a half of each byte.
        let run = match keys.ty {
            CacheType::F16 => return self.add_halves(queries, keys.codes, 2 * PAGE, at),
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
            let (codes, field) = (&keys.codes[block * run * PAGE..], Field::of(keys.ty, first));
            self.add(
                own,
                (codes, PAGE, C * S::LANES * run / BLOCK),
                #[inline(always)]
                |_, row, c| field.load(s, &row[at..][..C * S::LANES][c * S::LANES..]) * scales[c],
            );
        }
    }

    /// Adds the numbers from `at` on of the values from position `first` on, weighted.
    #[inline(always)]
    pub fn add_values(&mut self, weights: [&[f32]; R], values: &Head, first: usize, at: usize) {
        let (s, stride) = (self.s, values.codes.len() / PAGE);
        let codes = &values.codes[first * stride..];
        let run = match values.ty {
            CacheType::F16 => return self.add_halves(weights, codes, stride, at),
            CacheType::Q8_0 => BLOCK,
            CacheType::Q4_0 => BLOCK / 2,
        };
        let mut scales = [[0.0; PAGE]; C];
        let mut places = [(0, Field::of(values.ty, 0)); C];
        for (c, (scales, place)) in scales.iter_mut().zip(&mut places).enumerate() {
            let col = at + c * S::LANES;
            *place = (col / BLOCK * run + col % run, Field::of(values.ty, col));
            let halves = values.scales[2 * (col / BLOCK) * PAGE..].chunks_exact(2 * S::LANES);
            for (scales, halves) in scales.chunks_exact_mut(S::LANES).zip(halves) {
                s.load_f16(halves).store(scales);
            }
        }
        self.add(
            weights,
            (codes, stride, C * S::LANES * run / BLOCK),
            #[inline(always)]
            |k, row, c| {
                let (start, field) = places[c];
                field.load(s, &row[start..]) * s.splat(scales[c][(first + k) % PAGE])
            },
        );
    }

    #[inline(always)]
    fn add_halves(&mut self, a: [&[f32]; R], b: &[u8], stride: usize, at: usize) {
        let (s, bytes) = (self.s, 2 * C * S::LANES);
        self.add(
            a,
            (b, stride, bytes),
            #[inline(always)]
            |_, row, c| s.load_f16(&row[2 * at..][..bytes][2 * c * S::LANES..]),
        );
    }

    /// Adds `a[r][k] * load(k, row k of b, c)` for each `k` in turn. That reads `bytes` of a row.
    #[inline(always)]
    fn add(
        &mut self,
        mut a: [&[f32]; R],
        (b, stride, bytes): (&[u8], usize, usize),
        load: impl Fn(usize, &[u8], usize) -> S::F,
    ) {
        // Equal lengths let the compiler drop the checks from the loop.
        let (s, len) = (self.s, a[0].len());
        for a in &mut a {
            *a = &a[..len];
        }
        for (k, b) in (0..len).zip(b.chunks_exact(stride)) {
            for line in 0..(2 * C * S::LANES).div_ceil(CACHE_LINE) {
                s.prefetch(self.ahead, k * bytes + line * CACHE_LINE);
            }
            // The shorter side of the tile waits in registers while the longer goes by.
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
        self.ahead = &self.ahead[self.ahead.len().min(len * bytes)..];
    }
}

/// Where a code is in its byte.
#[derive(Clone, Copy)]
struct Field {
    /// The bits above it, and its width.
    above: u32,
    bits: u32,
}

impl Field {
    #[inline(always)]
    fn of(ty: CacheType, number: usize) -> Self {
        let (above, bits) = match ty {
            CacheType::Q4_0 if number % BLOCK < BLOCK / 2 => (4, 4),
            CacheType::Q4_0 => (0, 4),
            _ => (0, 8),
        };
        Self { above, bits }
    }

    #[inline(always)]
    fn load<S: Simd>(self, s: S, bytes: &[u8]) -> S::F {
        let codes = s.load_i8(bytes);
        if self.bits == 8 {
            return codes.to_floats();
        }
        let top = codes.shift_left(24 + self.above);
        top.shift_right_signed(28).to_floats()
    }
}
