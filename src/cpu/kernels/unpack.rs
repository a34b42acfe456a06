//! Unpacks a strip of weights into registers, block by block. `quant::Layout` defines what it
//! reads.
//!
//! The scheme is a compile-time constant, so each instance has no branch and no variable shift.

use std::marker::PhantomData;

use kiln_formats::quant::{
    BLOCK, Codebook, ConstScheme, FLOAT_STEP, Float, GroupScale, SIGN_BITS, Signs,
};

use crate::memory::CACHE_LINE;
use crate::simd::{Floats, Ints, Levels, R, Simd};

/// One block of a strip, in registers. There are scales and mins for each half of the block, for
/// the schemes in which the halves differ.
pub struct UnpackedBlock<S: Simd> {
    pub levels: [[S::I; 8]; R],
    pub scales: [[S::F; R]; 2],
    pub mins: [[S::F; R]; 2],
}

/// Reads one super-block of a strip: the blocks that share an f16 scale and min.
pub struct SuperBlockReader<'a, S: Simd, K> {
    s: S,
    header: &'a [u8],
    blocks: &'a [u8],
    scale: [S::F; R],
    min: [S::F; R],
    scheme: PhantomData<K>,
}

/// Prefetches as many bytes as `bytes` has, further on in the same stream.
#[inline(always)]
fn prefetch<S: Simd>(s: S, bytes: &[u8]) {
    for line in 0..bytes.len().div_ceil(CACHE_LINE) {
        s.prefetch(bytes, S::PREFETCH + line * CACHE_LINE);
    }
}

/// Takes `count` bytes of every row from the front of `bytes`.
#[inline(always)]
fn take<'a, S: Simd>(bytes: &mut &'a [u8], count: usize) -> &'a [u8] {
    let taken;
    (taken, *bytes) = bytes.split_at(count * R * S::LANES);
    taken
}

/// Widens sign-extended bytes. No f32 on the way is subnormal, which would be slow.
#[inline(always)]
fn e4m3<S: Simd>(s: S, bytes: S::I) -> S::F {
    let fields = bytes.shift_left(20) & s.splat_int(0x7f << 20);
    let normal = (fields + s.splat_int((127 - 7) << 23)).bits_as_floats();
    // Only under an exponent of 0 is this the smaller.
    let subnormal = normal.mul_add(s.splat(2.0), s.splat(-1.0 / 64.0));
    let sign = (bytes & s.splat_int(i32::MIN)) | s.splat_int(127 << 23);
    normal.min(subnormal) * sign.bits_as_floats()
}

#[inline(always)]
pub fn floats<S: Simd>(s: S, float: Float, block: &[u8]) -> [[S::F; R]; FLOAT_STEP] {
    prefetch(s, block);
    let mut weights = [[s.splat(0.0); R]; FLOAT_STEP];
    for (i, weight) in weights.as_flattened_mut().iter_mut().enumerate() {
        let bytes = &block[i * S::LANES * float.bytes()..];
        *weight = match float {
            Float::F32 => s.load_words(bytes).bits_as_floats(),
            Float::F16 => s.load_f16(bytes),
            Float::BF16 => s.load_u16(bytes).shift_left(16).bits_as_floats(),
            Float::E4M3 => e4m3(s, s.load_i8(bytes)),
        };
    }
    weights
}

impl<'a, S: Simd, K: ConstScheme> SuperBlockReader<'a, S, K> {
    const ROWS: usize = R * S::LANES;

    #[inline(always)]
    pub fn new(s: S, mut blocks: &'a [u8]) -> Self {
        let header = take::<S>(&mut blocks, const { K::SCHEME.header_bytes() });
        let mut factors = [[s.splat(1.0); R], [s.splat(0.0); R]];
        let halves = header.chunks_exact(2 * S::LANES);
        for (factor, bytes) in factors.as_flattened_mut().iter_mut().zip(halves) {
            *factor = s.load_f16(bytes);
        }
        Self {
            s,
            header,
            blocks,
            scale: factors[0],
            min: factors[1],
            scheme: PhantomData,
        }
    }

    #[inline(always)]
    pub fn block(&self, index: usize) -> UnpackedBlock<S> {
        let size = const { K::SCHEME.block_bytes() * Self::ROWS };
        let bytes = &mut &self.blocks[index * size..][..size];
        if index == 0 {
            prefetch(self.s, self.header);
        }
        prefetch(self.s, bytes);
        let mut block = UnpackedBlock {
            levels: [[self.s.splat_int(0); 8]; R],
            scales: [self.scale; 2],
            mins: [self.min; 2],
        };
        if const { K::SCHEME.codebook.is_some() } {
            self.points(bytes, &mut block);
        } else {
            if const { K::SCHEME.group_scale.bytes() > 0 } {
                for half in 0..const { BLOCK / K::SCHEME.group } {
                    self.group(bytes, &mut block.scales[half], &mut block.mins[half]);
                }
            }
            let (low, high) = const { K::SCHEME.planes() };
            self.plane(bytes, low, 0, &mut block.levels);
            if const { K::SCHEME.planes().1 > 0 } {
                self.plane(bytes, high, low, &mut block.levels);
            }
        }
        if let Some(table) = &const { Levels::of(&K::SCHEME).table } {
            for level in block.levels.as_flattened_mut() {
                *level = level.look_up(table);
            }
        }
        block
    }

    /// Reads a plane of `width` bits into the levels, from bit `shift` up.
    #[inline(always)]
    fn plane(&self, bytes: &mut &[u8], width: usize, shift: usize, levels: &mut [[S::I; 8]; R]) {
        let (s, words) = (self.s, take::<S>(bytes, 4 * width));
        let mask = s.splat_int(i32::from_ne_bytes([(0xff >> (8 - width)) << shift; 4]));
        for (r, levels) in levels.iter_mut().enumerate() {
            for (quad, level) in levels.iter_mut().enumerate() {
                let (word, bit) = (quad * width / 8, quad * width % 8);
                let word = s.load_words(&words[4 * (word * Self::ROWS + r * S::LANES)..]);
                let moved = match bit.checked_sub(shift) {
                    Some(down) => word.shift_right(down as u32),
                    None => word.shift_left((shift - bit) as u32),
                };
                *level = *level | (moved & mask);
            }
        }
    }

    /// Reads one group's scale and min, and multiplies those of the super-block by them.
    #[inline(always)]
    fn group(&self, bytes: &mut &[u8], scales: &mut [S::F; R], mins: &mut [S::F; R]) {
        let (s, kind) = (self.s, const { K::SCHEME.group_scale });
        let first = take::<S>(bytes, 1);
        let second = match kind {
            GroupScale::IntAndMin => take::<S>(bytes, 1),
            _ => first,
        };
        for r in 0..R {
            let signed = s.load_i8(&first[r * S::LANES..]);
            let byte = signed & s.splat_int(0xff);
            let (scale, min) = match kind {
                GroupScale::None | GroupScale::Int | GroupScale::IntAndMin => {
                    (signed.to_floats(), s.load_i8(&second[r * S::LANES..]))
                }
                GroupScale::Nibbles => ((byte & s.splat_int(15)).to_floats(), byte.shift_right(4)),
                // Read as an f32's exponent, the byte gives twice the scale. A 0 gives 0, not
                // 2^-128.
                GroupScale::E8M0 => (byte.shift_left(23).bits_as_floats() * s.splat(0.5), byte),
                GroupScale::E4M3 => {
                    let normal =
                        (byte.shift_left(20) + s.splat_int((127 - 8) << 23)).bits_as_floats();
                    let subnormal = byte.to_floats() * s.splat(1.0 / 1024.0);
                    (
                        byte.to_floats().if_below(s.splat(8.0), subnormal, normal),
                        byte,
                    )
                }
            };
            (scales[r], mins[r]) = (scales[r] * scale, mins[r] * min.to_floats());
        }
    }

    /// Reads a block of a codebook format.
    #[inline(always)]
    fn points(&self, bytes: &mut &[u8], block: &mut UnpackedBlock<S>) {
        let Some(codebook) = (const { K::SCHEME.codebook }) else {
            return;
        };
        let (s, high_bits) = (self.s, codebook.high_bits());
        let extras = take::<S>(bytes, const { K::SCHEME.group_bytes() });
        let signs = take::<S>(bytes, 4 * codebook.sign_words());
        let mut rest = [(s.splat_int(0), s.splat_int(0)); R];
        for (r, rest) in rest.iter_mut().enumerate() {
            *rest = extras_and_signs(s, &codebook, extras, signs, r);
        }

        // The codebook's points, indexed by the half of an octet (if each has its own), the vector
        // of rows, and the octet.
        let mut points = [[[s.splat_int(0); 4]; R]; 2];
        let halves = &mut points[..codebook.index_words()];
        for (half, points) in halves.iter_mut().enumerate() {
            for (r, (points, (extras, _))) in points.iter_mut().zip(rest).enumerate() {
                let indices = s.load_words(&bytes[4 * (half * R + r) * S::LANES..]);
                for (octet, point) in points.iter_mut().enumerate() {
                    let high = field(s, extras, (4 * half + octet) * high_bits, high_bits);
                    *point = field(s, indices, 8 * octet, 8) | high.shift_left(8);
                }
            }
        }
        let all = halves.as_flattened_mut().as_flattened_mut();
        S::I::gather(all, codebook.points);

        for (r, (extras, signs)) in rest.into_iter().enumerate() {
            for (octet, quads) in block.levels[r].as_chunks_mut().0.iter_mut().enumerate() {
                let signs = signs.shift_left(octet as u32) & s.splat_int(SIGN_BITS as i32);
                let word = points[0][r][octet] | points[1][r][octet].shift_left(4) | signs;
                let mask = s.splat_int(0x0f0f_0f0f);
                *quads = [word & mask, word.shift_right(4) & mask];
            }
            let step = s.splat(1.0 / f32::from(codebook.divisor));
            for (group, scales) in block.scales.iter_mut().enumerate() {
                let at = codebook.scales_at() + group * codebook.scale_bits;
                let n = field(s, extras, at, codebook.scale_bits);
                scales[r] = scales[r] * n.to_floats().mul_add(step + step, step);
            }
        }
    }
}

/// Collects the extra bits and the sign bits of vector `r` of a codebook format's block, wherever
/// each bit is stored.
#[inline(always)]
fn extras_and_signs<S: Simd>(
    s: S,
    codebook: &Codebook,
    extra_bytes: &[u8],
    sign_words: &[u8],
    r: usize,
) -> (S::I, S::I) {
    let mut extras = s.splat_int(0);
    for (at, bytes) in extra_bytes.chunks_exact(R * S::LANES).enumerate() {
        let byte = field(s, s.load_i8(&bytes[r * S::LANES..]), 0, 8);
        extras = extras | byte.shift_left((codebook.spare_bits() + 8 * at) as u32);
    }
    match codebook.signs {
        Signs::Each => (extras, s.load_words(&sign_words[4 * r * S::LANES..])),
        Signs::Even => {
            let word = s.load_words(&sign_words[4 * r * S::LANES..]);
            let signs = field(s, word, 0, 28);
            let mut parity = signs;
            for width in [16, 8, 4] {
                parity = parity ^ parity.shift_left(width);
            }
            let last = parity & s.splat_int(0xf << 28);
            (extras | word.shift_right(28), signs | last)
        }
        Signs::Shared(1) => {
            let top = extras.shift_left(31 - codebook.signs_at() as u32);
            (extras, top.shift_right_signed(31))
        }
        Signs::Shared(bits) => {
            let mut signs = field(s, extras, codebook.signs_at(), bits);
            for width in [4, 8, 16] {
                signs = signs | signs.shift_left(width);
            }
            (extras, signs)
        }
    }
}

#[inline(always)]
fn field<S: Simd>(s: S, bits: S::I, at: usize, width: usize) -> S::I {
    bits.shift_right(at as u32) & s.splat_int((1 << width) - 1)
}
