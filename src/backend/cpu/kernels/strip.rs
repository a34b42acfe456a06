//! The inner kernel of every matrix product: one strip of weights times one panel of rows.
//!
//! A block of the strip is unpacked into registers, `R` vectors of rows by eight quads, and stays
//! there while the panel's rows go by, `T` at a time. A lane owns a row of the weights, so nothing
//! is summed across lanes. One row (decode) and many (prefill) take the same steps in the same
//! order, and give the same bits.

use super::panel::{FloatBlock, PANEL};
use crate::backend::cpu::simd::{Floats, Ints, Part, Quantized, Simd};
use crate::quant::{BLOCK, Encoding, FLOAT_STEP, Float, GroupScale, Scheme};

/// How far ahead of the block in hand the weights are requested, in bytes. Tuned on Zen 5.
const PREFETCH: usize = 4096;
const CACHE_LINE: usize = 64;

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
    } else if const { S::NARROW_DOTS } {
        match x.rows {
            1 => Tiles::<S, 1, 1, 1>(s).multiply(encoding, strip, x, out),
            _ => Tiles::<S, 1, 2, PANEL>(s).multiply(encoding, strip, x, out),
        }
    } else {
        Tiles::<S, 1, 1, PANEL>(s).multiply(encoding, strip, x, out);
    }
}

/// The kernels for panels of up to `P` rows. With `P = 1` the sums never leave their registers.
#[derive(Clone, Copy)]
struct Tiles<S, const R: usize, const T: usize, const P: usize>(S);

/// A block of a strip, unpacked. Scales and mins are for each half, if the halves differ.
struct Block<S: Simd, const R: usize> {
    levels: [[S::I; 8]; R],
    scales: [[S::F; R]; 2],
    mins: [[S::F; R]; 2],
}

impl<S: Simd, const R: usize, const T: usize, const P: usize> Tiles<S, R, T, P> {
    /// The rows of the weights in a strip, and so the items in each of its fields.
    const ROWS: usize = R * S::LANES;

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
        mut strip: &[u8],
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
                let block_bytes = Self::ROWS * scheme.block_bytes();
                let mut sums = [[s.splat(0.0); R]; P];
                let (mut scale, mut min) = ([s.splat(1.0); R], [s.splat(0.0); R]);
                let mut left_in_span = 0;
                for x in x.quantized.chunks_exact(rows) {
                    self.prefetch(strip, block_bytes + CACHE_LINE);
                    if left_in_span == 0 {
                        left_in_span = scheme.span / BLOCK;
                        if scheme.header_bytes() > 0 {
                            scale = self.halves(&mut strip);
                        }
                        if MINS {
                            min = self.halves(&mut strip);
                        }
                    }
                    left_in_span -= 1;
                    let block = self.unpack::<HALVES>(scheme, &mut strip, scale, min);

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

    #[inline(always)]
    fn unpack<const HALVES: bool>(
        self,
        scheme: &Scheme,
        strip: &mut &[u8],
        scale: [S::F; R],
        min: [S::F; R],
    ) -> Block<S, R> {
        let mut block = Block {
            levels: [[self.0.splat_int(0); 8]; R],
            scales: [scale; 2],
            mins: [min; 2],
        };
        if scheme.group_scale != GroupScale::None {
            self.group(
                scheme.group_scale,
                strip,
                &mut block.scales[0],
                &mut block.mins[0],
            );
            if HALVES {
                self.group(
                    scheme.group_scale,
                    strip,
                    &mut block.scales[1],
                    &mut block.mins[1],
                );
            }
        }
        let levels = &mut block.levels;
        match scheme.bits {
            8 => self.plane::<8, 0>(strip, levels),
            4..8 => self.plane::<4, 0>(strip, levels),
            2..4 => self.plane::<2, 0>(strip, levels),
            _ => self.plane::<1, 0>(strip, levels),
        }
        match (scheme.bits, &scheme.table) {
            (6, _) => self.plane::<2, 4>(strip, levels),
            (5, _) => self.plane::<1, 4>(strip, levels),
            (3, _) => self.plane::<1, 2>(strip, levels),
            (_, Some(table)) => {
                for level in levels.as_flattened_mut() {
                    *level = level.look_up(table);
                }
            }
            _ => {}
        }
        block
    }

    /// Reads a plane of `WIDTH` bits into the levels, from bit `SHIFT` up.
    #[inline(always)]
    fn plane<const WIDTH: usize, const SHIFT: usize>(
        self,
        strip: &mut &[u8],
        levels: &mut [[S::I; 8]; R],
    ) {
        let (s, words) = (self.0, take(strip, 4 * WIDTH * Self::ROWS));
        let mask = s.splat_int(i32::from_ne_bytes([(0xff >> (8 - WIDTH)) << SHIFT; 4]));
        for (r, levels) in levels.iter_mut().enumerate() {
            for (quad, level) in levels.iter_mut().enumerate() {
                let (word, bit) = (quad * WIDTH / 8, quad * WIDTH % 8);
                let word = s.load_words(&words[4 * (word * Self::ROWS + r * S::LANES)..]);
                let moved = match bit.checked_sub(SHIFT) {
                    Some(down) => word.shift_right(down as u32),
                    None => word.shift_left((SHIFT - bit) as u32),
                };
                *level = *level | (moved & mask);
            }
        }
    }

    /// Reads one group's bytes, and multiplies the span's scales and mins by what they say.
    #[inline(always)]
    fn group(
        self,
        kind: GroupScale,
        strip: &mut &[u8],
        scales: &mut [S::F; R],
        mins: &mut [S::F; R],
    ) {
        let s = self.0;
        let first = take(strip, Self::ROWS);
        let second = if kind == GroupScale::IntAndMin {
            take(strip, Self::ROWS)
        } else {
            first
        };
        for r in 0..R {
            let (signed, nibble) = (s.load_i8(&first[r * S::LANES..]), s.splat_int(15));
            let byte = signed & s.splat_int(0xff);
            let (scale, min) = match kind {
                GroupScale::None | GroupScale::Int | GroupScale::IntAndMin => {
                    (signed.to_floats(), s.load_i8(&second[r * S::LANES..]))
                }
                GroupScale::Nibbles => ((byte & nibble).to_floats(), byte.shift_right(4)),
                // As an f32's exponent the byte means twice as much. A 0 gives 0, not 2^-128.
                GroupScale::E8M0 => (byte.shift_left(23).bits_as_floats() * s.splat(0.5), byte),
                GroupScale::E4M3 => {
                    let normal =
                        (byte.shift_left(20) + s.splat_int((127 - 8) << 23)).bits_as_floats();
                    let byte_as_number = byte.to_floats();
                    let subnormal = byte_as_number * s.splat(1.0 / 1024.0);
                    (
                        byte_as_number.if_below(s.splat(8.0), subnormal, normal),
                        byte,
                    )
                }
            };
            (scales[r], mins[r]) = (scales[r] * scale, mins[r] * min.to_floats());
        }
    }

    /// Reads an f16 for each row.
    #[inline(always)]
    fn halves(self, strip: &mut &[u8]) -> [S::F; R] {
        let (bytes, mut numbers) = (take(strip, 2 * Self::ROWS), [self.0.splat(0.0); R]);
        for (r, number) in numbers.iter_mut().enumerate() {
            *number = self.0.load_f16(&bytes[2 * r * S::LANES..]);
        }
        numbers
    }

    fn floats(self, float: Float, mut strip: &[u8], x: &Panel, out: Out) {
        let s = self.0;
        s.vectorize(
            #[inline(always)]
            || {
                let rows = if P == 1 { 1 } else { x.rows };
                let mut sums = [[s.splat(0.0); R]; P];
                for x in x.floats.chunks_exact(rows) {
                    self.prefetch(strip, FLOAT_STEP * Self::ROWS * float.bytes());
                    let weights = self.float_block(float, &mut strip);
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

    #[inline(always)]
    fn float_block(self, float: Float, strip: &mut &[u8]) -> [[S::F; R]; FLOAT_STEP] {
        let s = self.0;
        let mut weights = [[s.splat(0.0); R]; FLOAT_STEP];
        macro_rules! each {
            ($size:literal, $bytes:ident => $weight:expr) => {{
                let block = take(strip, FLOAT_STEP * Self::ROWS * $size);
                for (i, weight) in weights.as_flattened_mut().iter_mut().enumerate() {
                    let $bytes = &block[i * S::LANES * $size..];
                    *weight = $weight;
                }
            }};
        }
        match float {
            Float::F32 => each!(4, bytes => s.load_words(bytes).bits_as_floats()),
            Float::F16 => each!(2, bytes => s.load_f16(bytes)),
            Float::BF16 => each!(2, bytes => s.load_u16(bytes).shift_left(16).bits_as_floats()),
        }
        weights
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
    fn prefetch(self, strip: &[u8], bytes: usize) {
        for line in 0..bytes / CACHE_LINE {
            self.0.prefetch(strip, PREFETCH + line * CACHE_LINE);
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

#[inline(always)]
fn take<'a>(bytes: &mut &'a [u8], len: usize) -> &'a [u8] {
    let taken;
    (taken, *bytes) = bytes.split_at(len);
    taken
}
