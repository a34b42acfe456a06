//! WebAssembly's 128-bit SIMD, with and without the relaxed instructions.
//!
//! Those give a fused multiply-add and an int8 dot product, which the browser compiles to `vpdpbusd`
//! or `sdot`. A module cannot ask whether they exist, and one that has them does not load where they
//! do not. So the package blanks the functions that use them there, and chooses the other tier.

use std::arch::wasm32::*;

use half::f16;

use super::*;

#[derive(Clone, Copy)]
pub struct Wasm<const RELAXED: bool>;

#[derive(Clone, Copy)]
pub struct F<const RELAXED: bool>(v128);

#[derive(Clone, Copy)]
pub struct I<const RELAXED: bool>(v128);

impl<const RELAXED: bool> Wasm<RELAXED> {
    pub fn detect() -> Option<Self> {
        Some(Self)
    }

    /// [`Simd::dot`] in 16-bit integers. A quad of four rows widens to two vectors, in which each row
    /// has two lanes of the sums.
    #[inline(always)]
    fn dot_in_pairs<K: ConstScheme>(
        self,
        levels: &[[I<RELAXED>; 8]; R],
        x: &Int8Block,
        part: BlockPart,
    ) -> [I<RELAXED>; R] {
        let mut halves = [[i32x4_splat(0); 2]; R];
        for quad in part.quads() {
            let x = i16x8_extend_low_i8x16(i32x4_splat(x.quads[quad]));
            for ([low, high], levels) in halves.iter_mut().zip(levels) {
                let levels = levels[quad].0;
                *low = i32x4_add(*low, i32x4_dot_i16x8(u16x8_extend_low_u8x16(levels), x));
                *high = i32x4_add(*high, i32x4_dot_i16x8(u16x8_extend_high_u8x16(levels), x));
            }
        }
        let mut sums = [zero_offset::<Self, K>(self, x, part); R];
        for (sum, [low, high]) in sums.iter_mut().zip(halves) {
            *sum = *sum
                + I(i32x4_shuffle::<0, 2, 4, 6>(low, high))
                + I(i32x4_shuffle::<1, 3, 5, 7>(low, high));
        }
        sums
    }
}

/// Adds the products of four levels, which are below 128, and four signed bytes to each lane.
#[inline(always)]
fn add_quads<const RELAXED: bool>(
    sum: I<RELAXED>,
    levels: I<RELAXED>,
    x: I<RELAXED>,
) -> I<RELAXED> {
    I(i32x4_relaxed_dot_i8x16_i7x16_add(x.0, levels.0, sum.0))
}

#[inline(always)]
fn first<const N: usize>(bytes: &[u8]) -> [u8; N] {
    bytes.as_chunks().0[0]
}

/// Eight bytes, in the low half of a vector.
#[inline(always)]
fn low_half(bytes: &[u8]) -> v128 {
    u64x2(u64::from_le_bytes(first(bytes)), 0)
}

impl<const RELAXED: bool> Simd for Wasm<RELAXED> {
    const LANES: usize = 4;
    const HAS_32_REGISTERS: bool = false;
    const HAS_INT16_DOT: bool = true;
    const DOT_TOKENS: usize = if RELAXED { 4 } else { 1 };
    type F = F<RELAXED>;
    type I = I<RELAXED>;

    #[inline(always)]
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "relaxed-simd")]
        #[inline(never)]
        fn relaxed<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        #[inline(never)]
        fn strict<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        if const { RELAXED } {
            relaxed(work)
        } else {
            strict(work)
        }
    }

    #[inline(always)]
    fn splat(self, x: f32) -> Self::F {
        F(f32x4_splat(x))
    }

    #[inline(always)]
    fn splat_int(self, x: i32) -> Self::I {
        I(i32x4_splat(x))
    }

    #[inline(always)]
    fn load(self, from: &[f32]) -> Self::F {
        self.load_words(bytemuck::cast_slice(&from[..4]))
            .bits_as_floats()
    }

    /// No f32 on the way is subnormal, which would be slow.
    #[inline(always)]
    fn load_f16(self, from: &[u8]) -> Self::F {
        const EXPONENT: i32 = 0x1f << 23;
        let bits = I(i32x4_extend_low_i16x8(low_half(from))).shift_left(13);
        let fields = bits & self.splat_int(0x7fff << 13);
        let normal = (fields + self.splat_int((127 - 15) << 23)).bits_as_floats();
        // Only under an exponent of 0 is this the smaller.
        let subnormal = normal + normal - self.splat(1.0 / 16384.0);
        let is_not_finite = I(i32x4_gt(fields.0, i32x4_splat(EXPONENT - 1))).shift_right(24);
        let rest = (bits & self.splat_int(i32::MIN)) | is_not_finite.shift_left(23);
        (I(normal.min(subnormal).0) | rest).bits_as_floats()
    }

    #[inline(always)]
    fn load_i8(self, from: &[u8]) -> Self::I {
        let bytes = u32x4_splat(u32::from_le_bytes(first(from)));
        I(i32x4_extend_low_i16x8(i16x8_extend_low_i8x16(bytes)))
    }

    #[inline(always)]
    fn load_u16(self, from: &[u8]) -> Self::I {
        I(u32x4_extend_low_u16x8(low_half(from)))
    }

    #[inline(always)]
    fn load_words(self, from: &[u8]) -> Self::I {
        // SAFETY: the slice has the 16 bytes, and the load needs no alignment.
        I(unsafe { v128_load(from[..16].as_ptr().cast()) })
    }

    #[inline(always)]
    fn quantize_block(self, x: &[f32; BLOCK], factor: Self::F) -> [i32; BLOCK / 4] {
        let mut bytes = [0u8; BLOCK];
        for (x, bytes) in x.chunks_exact(16).zip(bytes.chunks_exact_mut(16)) {
            let mut ints = [i32x4_splat(0); 4];
            for (ints, x) in ints.iter_mut().zip(x.chunks_exact(4)) {
                *ints = (self.load(x) * factor).round().0;
            }
            let [a, b, c, d] = ints;
            let all = i8x16_narrow_i16x8(i16x8_narrow_i32x4(a, b), i16x8_narrow_i32x4(c, d));
            // SAFETY: the chunk has the 16 bytes, and the store needs no alignment.
            unsafe { v128_store(bytes.as_mut_ptr().cast(), all) }
        }
        bytemuck::cast(bytes)
    }

    #[inline(always)]
    fn dot<K: ConstScheme, const T: usize>(
        self,
        levels: &[[Self::I; 8]; R],
        x: &[Int8Block; T],
        part: BlockPart,
    ) -> [[Self::I; R]; T] {
        if const { !RELAXED } {
            let mut sums = [[self.splat_int(0); R]; T];
            for (sums, x) in sums.iter_mut().zip(x) {
                *sums = self.dot_in_pairs::<K>(levels, x, part);
            }
            return sums;
        }
        if const { !Levels::of(&K::SCHEME).is_wide() } {
            return chained_dots::<Self, K, T>(self, levels, x, part, add_quads);
        }
        // The instruction takes levels of only seven bits. So the top bits get a product of their
        // own, which also cancels the zero point of 128.
        let mut sums = [[self.splat_int(0); R]; T];
        for (sums, x) in sums.iter_mut().zip(x) {
            let mut tops = [self.splat_int(x.offsets[part as usize]); R];
            for quad in part.quads() {
                let x = self.splat_int(x.quads[quad]);
                for r in 0..R {
                    let levels = levels[r][quad];
                    sums[r] = add_quads(sums[r], levels & self.splat_int(0x7f7f_7f7f), x);
                    let top = levels.shift_right(7) & self.splat_int(0x0101_0101);
                    tops[r] = add_quads(tops[r], top, x);
                }
            }
            for r in 0..R {
                sums[r] = sums[r] + tops[r].shift_left(7);
            }
        }
        sums
    }

    #[inline(always)]
    fn add_pairs(self, sum: Self::I, a: Self::I, b: Self::I) -> Self::I {
        sum + I(i32x4_dot_i16x8(a.0, b.0))
    }
}

macro_rules! lane_wise {
    ($vector:ident: $($trait:ident $method:ident $instruction:ident),*) => {$(
        impl<const RELAXED: bool> $trait for $vector<RELAXED> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self($instruction(self.0, other.0))
            }
        }
    )*};
}

lane_wise!(F: Add add f32x4_add, Sub sub f32x4_sub, Mul mul f32x4_mul, Div div f32x4_div);
lane_wise!(I: Add add i32x4_add, BitAnd bitand v128_and, BitOr bitor v128_or,
    BitXor bitxor v128_xor);

impl<const RELAXED: bool> F<RELAXED> {
    #[inline(always)]
    fn lanes(self) -> [f32; 4] {
        // SAFETY: any bits are four floats.
        unsafe { std::mem::transmute(self.0) }
    }
}

impl<const RELAXED: bool> Floats for F<RELAXED> {
    type Ints = I<RELAXED>;

    #[inline(always)]
    fn mul_add(self, a: Self, b: Self) -> Self {
        if const { RELAXED } {
            Self(f32x4_relaxed_madd(self.0, a.0, b.0))
        } else {
            self * a + b
        }
    }

    /// The "pseudo" minimum is one instruction on x86, where the other takes eight.
    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self(f32x4_pmin(other.0, self.0))
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(f32x4_pmax(other.0, self.0))
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(f32x4_sqrt(self.0))
    }

    #[inline(always)]
    fn if_below(self, bound: Self, below: Self, otherwise: Self) -> Self {
        Self(v128_bitselect(
            below.0,
            otherwise.0,
            f32x4_lt(self.0, bound.0),
        ))
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> [Self; 2] {
        [
            Self(i32x4_shuffle::<0, 4, 1, 5>(self.0, other.0)),
            Self(i32x4_shuffle::<2, 6, 3, 7>(self.0, other.0)),
        ]
    }

    /// A conversion would saturate, which takes several instructions on x86.
    #[inline(always)]
    fn round(self) -> Self::Ints {
        // Adding 1.5 * 2^23 leaves the rounded integer in the low bits.
        let shift = f32x4_splat(12_582_912.0);
        I(i32x4_sub(f32x4_add(self.0, shift), shift))
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        let [a, b, c, d] = self.lanes();
        (a + b) + (c + d)
    }

    #[inline(always)]
    fn reduce_max(self) -> f32 {
        let pairs = self.max(Self(i32x4_shuffle::<2, 3, 0, 1>(self.0, self.0)));
        pairs
            .max(Self(i32x4_shuffle::<1, 0, 3, 2>(pairs.0, pairs.0)))
            .lanes()[0]
    }

    #[inline(always)]
    fn store(self, to: &mut [f32]) {
        // SAFETY: the slice has the 16 bytes, and the store needs no alignment.
        unsafe { v128_store(to[..4].as_mut_ptr().cast(), self.0) }
    }

    fn store_f16(self, to: &mut [u8]) {
        to.as_chunks_mut().0[..4]
            .copy_from_slice(&self.lanes().map(|x| f16::from_f32(x).to_le_bytes()));
    }
}

impl<const RELAXED: bool> Ints for I<RELAXED> {
    type Floats = F<RELAXED>;

    #[inline(always)]
    fn shift_left(self, bits: u32) -> Self {
        Self(i32x4_shl(self.0, bits))
    }

    #[inline(always)]
    fn shift_right(self, bits: u32) -> Self {
        Self(u32x4_shr(self.0, bits))
    }

    #[inline(always)]
    fn shift_right_signed(self, bits: u32) -> Self {
        Self(i32x4_shr(self.0, bits))
    }

    #[inline(always)]
    fn look_up(self, table: &[u8; 16]) -> Self {
        let table = Wasm::<RELAXED>.load_words(table).0;
        Self(if const { RELAXED } {
            i8x16_relaxed_swizzle(table, self.0)
        } else {
            i8x16_swizzle(table, self.0)
        })
    }

    #[inline(always)]
    fn gather(vectors: &mut [Self], points: Points) {
        let table = points.entries();
        for vector in vectors {
            let indices = v128_and(vector.0, i32x4_splat(last_index(table)));
            vector.0 = u32x4(
                table[u32x4_extract_lane::<0>(indices) as usize],
                table[u32x4_extract_lane::<1>(indices) as usize],
                table[u32x4_extract_lane::<2>(indices) as usize],
                table[u32x4_extract_lane::<3>(indices) as usize],
            );
        }
    }

    #[inline(always)]
    fn to_floats(self) -> Self::Floats {
        F(f32x4_convert_i32x4(self.0))
    }

    #[inline(always)]
    fn bits_as_floats(self) -> Self::Floats {
        F(self.0)
    }

    #[inline(always)]
    fn store_i8(self, to: &mut [u8]) {
        let shorts = i16x8_narrow_i32x4(self.0, self.0);
        let bytes = i32x4_extract_lane::<0>(i8x16_narrow_i16x8(shorts, shorts));
        to[..4].copy_from_slice(&bytes.to_le_bytes());
    }
}
