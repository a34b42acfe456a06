//! Reads a strip of weights block by block, into registers. `quant::Layout` defines what it reads.

use crate::backend::cpu::memory::CACHE_LINE;
use crate::backend::cpu::simd::{Floats, Ints, Simd};
use crate::quant::{BLOCK, Codebook, FLOAT_STEP, Float, GroupScale, SIGN_BITS, Scheme, Signs};

/// A strip of `R` vectors of rows, from the next block on.
pub struct Reader<'a, S: Simd, const R: usize> {
    s: S,
    rest: &'a [u8],
    /// The current span's numbers, and how many of its blocks are still to come.
    scale: [S::F; R],
    min: [S::F; R],
    left_in_span: usize,
}

/// Scales and mins are for each half, if the halves differ.
pub struct Block<S: Simd, const R: usize> {
    pub levels: [[S::I; 8]; R],
    pub scales: [[S::F; R]; 2],
    pub mins: [[S::F; R]; 2],
}

impl<'a, S: Simd, const R: usize> Reader<'a, S, R> {
    const ROWS: usize = R * S::LANES;

    #[inline(always)]
    pub fn new(s: S, strip: &'a [u8]) -> Self {
        Self {
            s,
            rest: strip,
            scale: [s.splat(1.0); R],
            min: [s.splat(0.0); R],
            left_in_span: 0,
        }
    }

    /// The next `bytes` bytes of every row.
    #[inline(always)]
    fn take(&mut self, bytes: usize) -> &'a [u8] {
        for line in 0..(bytes * Self::ROWS).div_ceil(CACHE_LINE) {
            self.s.prefetch(self.rest, S::PREFETCH + line * CACHE_LINE);
        }
        let taken;
        (taken, self.rest) = self.rest.split_at(bytes * Self::ROWS);
        taken
    }

    #[inline(always)]
    pub fn floats(&mut self, float: Float) -> [[S::F; R]; FLOAT_STEP] {
        let s = self.s;
        let mut weights = [[s.splat(0.0); R]; FLOAT_STEP];
        macro_rules! each {
            ($size:literal, $bytes:ident => $weight:expr) => {{
                let block = self.take(FLOAT_STEP * $size);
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

    /// `HALVES` and `MINS` repeat what `scheme` says, so that they are known when compiling.
    #[inline(always)]
    pub fn block<const HALVES: bool, const MINS: bool>(&mut self, scheme: &Scheme) -> Block<S, R> {
        if self.left_in_span == 0 {
            self.left_in_span = scheme.span / BLOCK;
            if scheme.header_bytes() > 0 {
                self.scale = self.halves();
            }
            if MINS {
                self.min = self.halves();
            }
        }
        self.left_in_span -= 1;
        let mut block = self.blank();
        if scheme.group_scale != GroupScale::None {
            self.group(scheme.group_scale, &mut block.scales[0], &mut block.mins[0]);
            if HALVES {
                self.group(scheme.group_scale, &mut block.scales[1], &mut block.mins[1]);
            }
        }
        match (&scheme.codebook, scheme.bits) {
            (Some(codebook), _) if !MINS => block = self.points(codebook, scheme),
            (_, 8) => self.plane::<8, 0>(&mut block.levels),
            (_, 4..8) => self.plane::<4, 0>(&mut block.levels),
            (_, 2..4) => self.plane::<2, 0>(&mut block.levels),
            _ => self.plane::<1, 0>(&mut block.levels),
        }
        match (scheme.bits, &scheme.table) {
            (6, _) => self.plane::<2, 4>(&mut block.levels),
            (5, _) => self.plane::<1, 4>(&mut block.levels),
            (3, _) => self.plane::<1, 2>(&mut block.levels),
            (_, Some(table)) if !MINS => {
                for level in block.levels.as_flattened_mut() {
                    *level = level.look_up(table);
                }
            }
            _ => {}
        }
        block
    }

    #[inline(always)]
    fn blank(&self) -> Block<S, R> {
        Block {
            levels: [[self.s.splat_int(0); 8]; R],
            scales: [self.scale; 2],
            mins: [self.min; 2],
        }
    }

    /// An f16 for each row.
    #[inline(always)]
    fn halves(&mut self) -> [S::F; R] {
        let (bytes, mut numbers) = (self.take(2), [self.s.splat(0.0); R]);
        for (r, number) in numbers.iter_mut().enumerate() {
            *number = self.s.load_f16(&bytes[2 * r * S::LANES..]);
        }
        numbers
    }

    /// Reads a plane of `WIDTH` bits into the levels, from bit `SHIFT` up.
    #[inline(always)]
    fn plane<const WIDTH: usize, const SHIFT: usize>(&mut self, levels: &mut [[S::I; 8]; R]) {
        let (s, words) = (self.s, self.take(4 * WIDTH));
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
    fn group(&mut self, kind: GroupScale, scales: &mut [S::F; R], mins: &mut [S::F; R]) {
        let (s, first) = (self.s, self.take(1));
        let second = if kind == GroupScale::IntAndMin {
            self.take(1)
        } else {
            first
        };
        for r in 0..R {
            let signed = s.load_i8(&first[r * S::LANES..]);
            let byte = signed & s.splat_int(0xff);
            let (scale, min) = match kind {
                GroupScale::None | GroupScale::Int | GroupScale::IntAndMin => {
                    (signed.to_floats(), s.load_i8(&second[r * S::LANES..]))
                }
                GroupScale::Nibbles => ((byte & s.splat_int(15)).to_floats(), byte.shift_right(4)),
                // As an f32's exponent the byte means twice as much. A 0 gives 0, not 2^-128.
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
    fn points(&mut self, codebook: &Codebook, scheme: &Scheme) -> Block<S, R> {
        // A block of its own: were this loop to index the caller's, every format's would be in memory.
        let mut block = self.blank();
        let (s, entries, high_bits) = (self.s, codebook.points.entries(), codebook.high_bits());
        let bytes = self.take(scheme.group_bytes());
        let sign_words = self.take(4 * codebook.sign_words());
        let index_words = self.take(4 * codebook.index_words());
        for r in 0..R {
            let mut extras = s.splat_int(0);
            for (at, bytes) in (codebook.spare_bits()..)
                .step_by(8)
                .zip(bytes.chunks_exact(Self::ROWS))
            {
                extras = extras
                    | field(s, s.load_i8(&bytes[r * S::LANES..]), 0, 8).shift_left(at as u32);
            }
            let mut signs;
            if let Signs::Shared(bits) = codebook.signs {
                signs = field(s, extras, codebook.signs_at(), bits);
                for width in [1, 2, 4, 8, 16] {
                    signs = signs | signs.shift_left(if width < bits { 0 } else { width as u32 });
                }
            } else {
                signs = s.load_words(&sign_words[4 * r * S::LANES..]);
            }
            if codebook.signs == Signs::Even {
                (extras, signs) = (extras | signs.shift_right(28), field(s, signs, 0, 28));
                let mut parity = signs;
                for width in [16, 8, 4] {
                    parity = parity ^ parity.shift_left(width);
                }
                signs = signs | parity.shift_right(28).shift_left(28);
            }

            let mut words = [s.splat_int(0); 4];
            for (half, indices) in index_words.chunks_exact(4 * Self::ROWS).enumerate() {
                let indices = s.load_words(&indices[4 * r * S::LANES..]);
                for (octet, word) in words.iter_mut().enumerate() {
                    let high = field(s, extras, (4 * half + octet) * high_bits, high_bits);
                    let index = field(s, indices, 8 * octet, 8) | high.shift_left(8);
                    *word = *word | index.gather(entries).shift_left(4 * half as u32);
                }
            }
            for (octet, word) in words.into_iter().enumerate() {
                let word = word | (signs.shift_left(octet as u32) & s.splat_int(SIGN_BITS as i32));
                block.levels[r][2 * octet] = word & s.splat_int(0x0f0f_0f0f);
                block.levels[r][2 * octet + 1] = word.shift_right(4) & s.splat_int(0x0f0f_0f0f);
            }
            let step = s.splat(1.0 / f32::from(codebook.divisor));
            for (group, scales) in block.scales.iter_mut().enumerate() {
                let n = field(
                    s,
                    extras,
                    codebook.scales_at() + group * codebook.scale_bits,
                    codebook.scale_bits,
                );
                scales[r] = scales[r] * n.to_floats().mul_add(step + step, step);
            }
        }
        block
    }
}

#[inline(always)]
fn field<S: Simd>(s: S, bits: S::I, at: usize, width: usize) -> S::I {
    bits.shift_right(at as u32) & s.splat_int((1 << width) - 1)
}
