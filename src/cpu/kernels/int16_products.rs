//! The two matrix products of attention over an [int16 cache](crate::int16_cache), for a tile of
//! queries and one page.

use crate::memory::CACHE_LINE;
use crate::simd::{Floats, Ints, MAX_LANES, Simd};

/// `out = out * keep + (a × b) * factor`, with a `keep` and a `factor` for each row. `a` and `b` are
/// words.
pub struct Product<'a> {
    pub a: &'a [f32],
    pub a_stride: usize,
    /// The words of a row of `a`, and the rows of `b`, that take part.
    pub depth: usize,
    pub b: &'a [u8],
    pub b_stride: usize,
    /// The columns of `b` that take part.
    pub cols: usize,
    pub factors: &'a [f32],
    /// Without them, `out` is not read.
    pub keeps: Option<&'a [f32]>,
    pub out: &'a mut [f32],
    pub out_stride: usize,
    /// The memory that is read after `b`.
    pub next: &'a [u8],
    /// How far ahead to prefetch, through `b` and then `next`.
    pub lead: usize,
}

impl Product<'_> {
    pub fn run<S: Simd>(mut self, s: S) {
        if const { S::HAS_32_REGISTERS } {
            self.in_tiles::<S, 4>(s);
        } else {
            self.in_tiles::<S, 2>(s);
        }
    }

    /// Eight rows go as two fours, and five as four and one.
    fn in_tiles<S: Simd, const C: usize>(&mut self, s: S) {
        let mut first = 0;
        while first < self.factors.len() {
            first += match self.factors.len() - first {
                8 | 4 | 5 => self.rows::<S, 4, C>(s, first),
                6.. => self.rows::<S, 6, C>(s, first),
                3 => self.rows::<S, 3, C>(s, first),
                2 => self.rows::<S, 2, 4>(s, first),
                _ => self.rows::<S, 1, 4>(s, first),
            };
        }
    }

    /// Computes the `R` rows from `first` on, in tiles of up to `C` vectors. Returns `R`.
    fn rows<S: Simd, const R: usize, const C: usize>(&mut self, s: S, first: usize) -> usize {
        s.vectorize(
            #[inline(always)]
            || {
                let mut col = 0;
                while col < self.cols {
                    let left = (self.cols - col) / S::LANES;
                    col += if left >= C {
                        self.tile::<S, R, C>(s, first, col)
                    } else if left >= 2 || const { S::LANES < MAX_LANES } {
                        self.tile::<S, R, 2>(s, first, col)
                    } else {
                        self.tile::<S, R, 1>(s, first, col)
                    };
                }
            },
        );
        R
    }

    /// Returns the number of columns that it has computed.
    #[inline(always)]
    fn tile<S: Simd, const R: usize, const C: usize>(
        &mut self,
        s: S,
        first: usize,
        col: usize,
    ) -> usize {
        let mut a: [&[i32]; R] = [&[]; R];
        let mut out: [&mut [f32]; R] = [(); R].map(|()| Default::default());
        let mut rest = &mut self.out[first * self.out_stride..];
        for r in 0..R {
            a[r] = &bytemuck::cast_slice(&self.a[(first + r) * self.a_stride..])[..self.depth];
            let row = rest.split_off_mut(..self.out_stride).expect("a row");
            out[r] = &mut row[col..][..C * S::LANES];
        }
        let (b, bytes) = ((&self.b[4 * col..], 4 * self.b_stride), 4 * C * S::LANES);
        let sums = if first == 0 {
            // Only the first rows wait for memory. They prefetch as much as they read.
            let (near, next, read) = (self.b, self.next, col * 4 * self.depth + self.lead);
            dots::<S, R, C>(
                s,
                a,
                b,
                #[inline(always)]
                |k| {
                    let at = read + k * bytes;
                    let (from, at) = at
                        .checked_sub(near.len())
                        .map_or((near, at), |at| (next, at));
                    for line in (0..bytes).step_by(CACHE_LINE) {
                        s.prefetch(from, at + line);
                    }
                },
            )
        } else {
            dots::<S, R, C>(s, a, b, |_| {})
        };
        let factors = &self.factors[first..][..R];
        let mut products = [[s.splat(0.0); C]; R];
        for r in 0..R {
            for c in 0..C {
                products[r][c] = sums[r][c].to_floats() * s.splat(factors[r]);
            }
        }
        if let Some(keeps) = self.keeps {
            let keeps = &keeps[first..][..R];
            for r in 0..R {
                for c in 0..C {
                    let old = s.load(&out[r][c * S::LANES..]);
                    products[r][c] = old.mul_add(s.splat(keeps[r]), products[r][c]);
                }
            }
        }
        for r in 0..R {
            for c in 0..C {
                products[r][c].store(&mut out[r][c * S::LANES..]);
            }
        }
        C * S::LANES
    }
}

/// The dot products of `R` rows of `a` with `C` vectors of `b`, whose rows are `stride` bytes apart.
#[inline(always)]
fn dots<S: Simd, const R: usize, const C: usize>(
    s: S,
    a: [&[i32]; R],
    (b, stride): (&[u8], usize),
    before_each: impl Fn(usize),
) -> [[S::I; C]; R] {
    let (depth, bytes, mut sums) = (a[0].len(), 4 * C * S::LANES, [[s.splat_int(0); C]; R]);
    // A check for each row of `b` would take issue slots, of which AVX2 has none to spare.
    assert!(depth > 0 && (depth - 1) * stride + bytes <= b.len());
    for k in 0..depth {
        before_each(k);
        // SAFETY: the last row is in bounds.
        let b = unsafe { b.get_unchecked(k * stride..k * stride + bytes) };
        let mut row = [s.splat_int(0); C];
        for (c, vector) in row.iter_mut().enumerate() {
            *vector = s.load_words(&b[4 * c * S::LANES..]);
        }
        for (sums, a) in sums.iter_mut().zip(a) {
            let a = s.splat_int(a[k]);
            for (sum, &b) in sums.iter_mut().zip(&row) {
                *sum = s.add_pairs(*sum, a, b);
            }
        }
    }
    sums
}
