//! The portable fallback: plain arrays, which the compiler vectorises for the target's baseline.

use std::array::from_fn;

use half::f16;

use super::*;

const LANES: usize = 8;

#[derive(Clone, Copy)]
pub struct Portable;

#[derive(Clone, Copy)]
pub struct ArrayVector<T>([T; LANES]);

type F = ArrayVector<f32>;
type I = ArrayVector<i32>;

impl Portable {
    pub fn detect() -> Option<Self> {
        Some(Self)
    }
}

impl<T: Copy> ArrayVector<T> {
    #[inline(always)]
    fn zip(self, other: Self, join: impl Fn(T, T) -> T) -> Self {
        Self(from_fn(|lane| join(self.0[lane], other.0[lane])))
    }

    #[inline(always)]
    fn read<const N: usize>(bytes: &[u8], convert: impl Fn([u8; N]) -> T) -> Self {
        let items = &bytes.as_chunks().0[..LANES];
        Self(from_fn(|lane| convert(items[lane])))
    }
}

/// Converts an f16 to f32. Unlike `half`'s conversion this has no branch, so it vectorises.
#[inline(always)]
fn widen(bytes: [u8; 2]) -> f32 {
    let bits = u32::from(u16::from_le_bytes(bytes));
    let rebias = f32::from_bits((127 + 127 - 15) << 23);
    let magnitude = f32::from_bits((bits & 0x7fff) << 13) * rebias;
    let not_finite = u32::from(bits & 0x7c00 == 0x7c00) * 0x7f80_0000;
    f32::from_bits(magnitude.to_bits() | not_finite | (bits & 0x8000) << 16)
}

impl Simd for Portable {
    const LANES: usize = LANES;
    const HAS_32_REGISTERS: bool = false;
    const DOT_TOKENS: usize = 1;
    type F = F;
    type I = I;

    #[inline(never)]
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    #[inline(always)]
    fn splat(self, x: f32) -> F {
        ArrayVector([x; LANES])
    }

    #[inline(always)]
    fn splat_int(self, x: i32) -> I {
        ArrayVector([x; LANES])
    }

    #[inline(always)]
    fn load(self, from: &[f32]) -> F {
        ArrayVector(from.as_chunks().0[0])
    }

    #[inline(always)]
    fn load_f16(self, from: &[u8]) -> F {
        ArrayVector::read(from, widen)
    }

    #[inline(always)]
    fn load_i8(self, from: &[u8]) -> I {
        ArrayVector::read(from, |bytes| i8::from_le_bytes(bytes).into())
    }

    #[inline(always)]
    fn load_u16(self, from: &[u8]) -> I {
        ArrayVector::read(from, |bytes| u16::from_le_bytes(bytes).into())
    }

    #[inline(always)]
    fn load_words(self, from: &[u8]) -> I {
        ArrayVector::read(from, i32::from_le_bytes)
    }

    #[inline]
    fn dot<K: ConstScheme, const T: usize>(
        self,
        levels: &[[I; 8]; R],
        x: &[Int8Block; T],
        part: BlockPart,
    ) -> [[I; R]; T] {
        let row = |levels: &[I; 8], x: &Int8Block| {
            let mut sum = zero_offset::<Self, K>(self, x, part);
            for quad in part.quads() {
                for (byte, x) in (0..).zip(x.quads[quad].to_le_bytes()) {
                    let level = levels[quad].shift_right(8 * byte) & self.splat_int(0xff);
                    sum = sum.zip(level, |sum, level| sum + level * i32::from(x as i8));
                }
            }
            sum
        };
        from_fn(|t| from_fn(|r| row(&levels[r], &x[t])))
    }
}

macro_rules! lane_wise {
    ($vector:ty: $($trait:ident $method:ident $function:path),*) => {$(
        impl $trait for $vector {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                self.zip(other, $function)
            }
        }
    )*};
}

lane_wise!(F: Add add f32::add, Sub sub f32::sub, Mul mul f32::mul, Div div f32::div);
lane_wise!(I: Add add i32::wrapping_add, BitAnd bitand i32::bitand, BitOr bitor i32::bitor,
    BitXor bitxor i32::bitxor);

impl Floats for F {
    type Ints = I;

    /// This is not fused, since without the instruction `f32::mul_add` is a slow library call.
    #[inline(always)]
    fn mul_add(self, a: F, b: F) -> F {
        self * a + b
    }

    #[inline(always)]
    fn min(self, other: F) -> F {
        self.if_below(other, self, other)
    }

    #[inline(always)]
    fn max(self, other: F) -> F {
        other.if_below(self, self, other)
    }

    #[inline(always)]
    fn sqrt(self) -> F {
        Self(self.0.map(f32::sqrt))
    }

    #[inline(always)]
    fn if_below(self, bound: F, below: F, otherwise: F) -> F {
        Self(from_fn(|lane| match self.0[lane] < bound.0[lane] {
            true => below.0[lane],
            false => otherwise.0[lane],
        }))
    }

    #[inline(always)]
    fn interleave(self, other: F) -> [F; 2] {
        let half = |first: usize| from_fn(|lane| [self, other][lane % 2].0[first + lane / 2]);
        [Self(half(0)), Self(half(LANES / 2))]
    }

    #[inline(always)]
    fn round(self) -> I {
        // Adding 1.5 * 2^23 leaves the rounded integer in the low bits.
        const SHIFT: f32 = 12_582_912.0;
        ArrayVector(
            self.0
                .map(|x| (x + SHIFT).to_bits().wrapping_sub(SHIFT.to_bits()) as i32),
        )
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        self.0.into_iter().sum()
    }

    #[inline(always)]
    fn reduce_max(self) -> f32 {
        self.0.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline(always)]
    fn store(self, to: &mut [f32]) {
        to[..LANES].copy_from_slice(&self.0);
    }

    fn store_f16(self, to: &mut [u8]) {
        to.as_chunks_mut().0[..LANES]
            .copy_from_slice(&self.0.map(|x| f16::from_f32(x).to_le_bytes()));
    }
}

impl Ints for I {
    type Floats = F;

    #[inline(always)]
    fn shift_left(self, bits: u32) -> I {
        Self(self.0.map(|x| x << bits))
    }

    #[inline(always)]
    fn shift_right(self, bits: u32) -> I {
        Self(self.0.map(|x| (x as u32 >> bits) as i32))
    }

    #[inline(always)]
    fn shift_right_signed(self, bits: u32) -> I {
        Self(self.0.map(|x| x >> bits))
    }

    fn look_up(self, table: &[u8; 16]) -> I {
        let entry = |code: u8| table[usize::from(code & 15)];
        Self(
            self.0
                .map(|x| i32::from_le_bytes(x.to_le_bytes().map(entry))),
        )
    }

    fn gather(vectors: &mut [I], points: Points) {
        let table = points.entries();
        for index in vectors.iter_mut().flat_map(|vector| &mut vector.0) {
            *index = table[(*index & last_index(table)) as usize] as i32;
        }
    }

    #[inline(always)]
    fn to_floats(self) -> F {
        ArrayVector(self.0.map(|x| x as f32))
    }

    #[inline(always)]
    fn bits_as_floats(self) -> F {
        ArrayVector(self.0.map(|x| f32::from_bits(x as u32)))
    }

    #[inline(always)]
    fn store_i8(self, to: &mut [u8]) {
        to[..LANES].copy_from_slice(&self.0.map(|x| x as u8));
    }
}
