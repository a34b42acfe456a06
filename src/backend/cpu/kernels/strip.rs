//! The inner kernel of every matrix product: one strip of weights times one panel of rows.
//!
//! A block of the strip is unpacked into registers, `R` vectors of rows by eight quads, and stays
//! there while the panel's rows go by, `T` at a time. A lane owns a row of the weights, so nothing
//! is summed across lanes. One row (decode) and many (prefill) take the same steps in the same
//! order, and give the same bits.

use super::panel::{FloatBlock, PANEL};
use super::unpack::{Block, Reader};
use crate::backend::cpu::simd::{Floats, Ints, Part, Quantized, Simd};
use crate::quant::{BLOCK, Encoding, FLOAT_STEP, Float, Scheme};

/// The rows of the weights in a strip.
pub const fn strip_rows<S: Simd>() -> usize {
    if S::ROOMY { 2 * S::LANES } else { S::LANES }
}

/// A panel, in the forms that its node's weights need.
pub struct Panel<'a> {
    pub rows: usize,
    pub quantized: &'a [Quantized],
    pub floats: &'a [FloatBlock],
}

/// Where the products go: a row of the panel every `stride` numbers.
pub struct Out<'a> {
    pub numbers: &'a mut [f32],
    pub stride: usize,
}

pub fn multiply<S: Simd>(s: S, encoding: &Encoding, strip: &[u8], x: &Panel, out: Out) {
    // Conditions that are `const` on their own keep the other branch from being compiled.
    if const { S::ROOMY } {
        match x.rows {
            1 => Tiles::<S, 2, 1, 1>(s).multiply(encoding, strip, x, out),
            _ => Tiles::<S, 2, 4, PANEL>(s).multiply(encoding, strip, x, out),
        }
    } else if const { S::DOT_TOKENS == 1 } {
        Tiles::<S, 1, 1, PANEL>(s).multiply(encoding, strip, x, out);
    } else if x.rows == 1 {
        Tiles::<S, 1, 1, 1>(s).multiply(encoding, strip, x, out);
    } else if const { S::DOT_TOKENS == 2 } {
        Tiles::<S, 1, 2, PANEL>(s).multiply(encoding, strip, x, out);
    } else {
        Tiles::<S, 1, 4, PANEL>(s).multiply(encoding, strip, x, out);
    }
}

/// The kernels for panels of up to `P` rows. With `P = 1` the sums never leave their registers.
#[derive(Clone, Copy)]
struct Tiles<S, const R: usize, const T: usize, const P: usize>(S);

impl<S: Simd, const R: usize, const T: usize, const P: usize> Tiles<S, R, T, P> {
    fn multiply(self, encoding: &Encoding, strip: &[u8], x: &Panel, out: Out) {
        let scheme = match encoding {
            Encoding::Float(float) => return self.floats(*float, strip, x, out),
            Encoding::Coded(scheme) => scheme,
        };
        if const { S::NARROW_DOTS } {
            match scheme.highest_level() {
                ..16 => return self.coded::<4>(scheme, strip, x, out),
                16..64 => return self.coded::<6>(scheme, strip, x, out),
                64.. => {}
            }
        }
        self.coded::<8>(scheme, strip, x, out);
    }

    fn coded<const BITS: usize>(self, scheme: &Scheme, strip: &[u8], x: &Panel, out: Out) {
        match (scheme.group < BLOCK, scheme.has_min()) {
            (false, false) => self.blocks::<BITS, false, false>(scheme, strip, x, out),
            (false, true) => self.blocks::<BITS, false, true>(scheme, strip, x, out),
            (true, false) => self.blocks::<BITS, true, false>(scheme, strip, x, out),
            (true, true) => self.blocks::<BITS, true, true>(scheme, strip, x, out),
        }
    }

    fn blocks<const BITS: usize, const HALVES: bool, const MINS: bool>(
        self,
        scheme: &Scheme,
        strip: &[u8],
        x: &Panel,
        out: Out,
    ) {
        let s = self.0;
        s.vectorize(
            #[inline(always)]
            || {
                let rows = if P == 1 { 1 } else { x.rows };
                let zero_log2 = if MINS {
                    None
                } else {
                    scheme.zero.checked_ilog2().or(Some(0))
                };
                let mut sums = [[s.splat(0.0); R]; P];
                let mut reader = Reader::new(s, strip);
                for x in x.quantized.chunks_exact(rows) {
                    let block = reader.block::<HALVES, MINS>(scheme);
                    let (x, x_rest) = x.as_chunks::<T>();
                    let (sums, sums_rest) = sums[..rows].as_chunks_mut::<T>();
                    for (x, sums) in x.iter().zip(sums) {
                        self.add_block::<T, BITS, HALVES, MINS>(&block, zero_log2, x, sums);
                    }
                    for (x, sums) in x_rest.as_chunks().0.iter().zip(sums_rest.as_chunks_mut().0) {
                        self.add_block::<1, BITS, HALVES, MINS>(&block, zero_log2, x, sums);
                    }
                }
                self.store(&sums[..rows], out);
            },
        );
    }

    #[inline(always)]
    fn add_block<const N: usize, const BITS: usize, const HALVES: bool, const MINS: bool>(
        self,
        block: &Block<S, R>,
        zero_log2: Option<u32>,
        x: &[Quantized; N],
        sums: &mut [[S::F; R]; N],
    ) {
        let s = self.0;
        let mut terms = [[s.splat(0.0); R]; N];
        // Written out, and not a loop, so that `part` is surely a constant in each.
        macro_rules! add_part {
            ($half:literal, $part:expr) => {
                let dots = s.dot::<R, N, BITS>(&block.levels, zero_log2, x, $part);
                for t in 0..N {
                    for r in 0..R {
                        let (dot, scale) = (dots[t][r].to_floats(), block.scales[$half][r]);
                        let term = &mut terms[t][r];
                        *term = if $half == 0 {
                            dot * scale
                        } else {
                            dot.mul_add(scale, *term)
                        };
                        if MINS {
                            let negated_sum = s.splat_int(x[t].negated_sums[$part as usize]);
                            *term = negated_sum.to_floats().mul_add(block.mins[$half][r], *term);
                        }
                    }
                }
            };
        }
        if HALVES {
            add_part!(0, Part::FirstHalf);
            add_part!(1, Part::SecondHalf);
        } else {
            add_part!(0, Part::Whole);
        }
        for t in 0..N {
            for r in 0..R {
                sums[t][r] = terms[t][r].mul_add(s.splat(x[t].scale), sums[t][r]);
            }
        }
    }

    fn floats(self, float: Float, strip: &[u8], x: &Panel, out: Out) {
        let s = self.0;
        s.vectorize(
            #[inline(always)]
            || {
                let rows = if P == 1 { 1 } else { x.rows };
                let mut sums = [[s.splat(0.0); R]; P];
                let mut reader = Reader::new(s, strip);
                for x in x.floats.chunks_exact(rows) {
                    let weights = reader.floats(float);
                    let (x, x_rest) = x.as_chunks::<T>();
                    let (sums, sums_rest) = sums[..rows].as_chunks_mut::<T>();
                    for (x, sums) in x.iter().zip(sums) {
                        self.add_floats::<T>(&weights, x, sums);
                    }
                    for (x, sums) in x_rest.as_chunks().0.iter().zip(sums_rest.as_chunks_mut().0) {
                        self.add_floats::<1>(&weights, x, sums);
                    }
                }
                self.store(&sums[..rows], out);
            },
        );
    }

    /// Each block is summed apart, so that with one row the blocks' chains can overlap.
    #[inline(always)]
    fn add_floats<const N: usize>(
        self,
        weights: &[[S::F; R]; FLOAT_STEP],
        x: &[FloatBlock; N],
        sums: &mut [[S::F; R]; N],
    ) {
        let mut terms = [[self.0.splat(0.0); R]; N];
        for (col, weights) in weights.iter().enumerate() {
            for (terms, x) in terms.iter_mut().zip(x) {
                for (term, weight) in terms.iter_mut().zip(weights) {
                    *term = weight.mul_add(self.0.splat(x[col]), *term);
                }
            }
        }
        for (sum, &term) in sums.as_flattened_mut().iter_mut().zip(terms.as_flattened()) {
            *sum = *sum + term;
        }
    }

    #[inline(always)]
    fn store(self, sums: &[[S::F; R]], out: Out) {
        for (row, sums) in sums.iter().enumerate() {
            for (r, sum) in sums.iter().enumerate() {
                sum.store(&mut out.numbers[row * out.stride + r * S::LANES..]);
            }
        }
    }
}
