//! The SIMD layer. Kernels are written once over [`Simd`], whose values prove that the processor
//! has an instruction set, so using it is safe.
//!
//! Everything between [`Simd::vectorize`] and an intrinsic has to be inlined, or the intrinsic
//! becomes a call. That is why kernels are `#[inline(always)]` and loop with `for`, not closures.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod dot;
pub mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(target_arch = "x86_64")]
mod pairs;
#[cfg(not(target_arch = "wasm32"))]
mod portable;
#[cfg(target_arch = "wasm32")]
mod wasm;

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Sub};

use kiln_formats::quant::{BLOCK, ConstScheme, Points};

pub use dot::{BlockPart, Int8Block, Int16Block, Levels, R};
#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
#[cfg(not(target_arch = "wasm32"))]
pub use portable::Portable;
#[cfg(target_arch = "wasm32")]
pub use wasm::Wasm;
#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};

/// The most lanes that any instruction set has.
pub const MAX_LANES: usize = 16;

/// An instruction set. Loads and stores use the start of their slice, and panic if it is too short.
pub trait Simd: Copy + Send + Sync + 'static {
    const LANES: usize;
    /// Whether there are 32 vector registers, as opposed to 16. This decides the tile sizes.
    const HAS_32_REGISTERS: bool;
    /// Whether [`Simd::dot`] accumulates in the two 16-bit halves of each lane, as `vpmaddubsw`
    /// does.
    const SUMS_IN_I16: bool = false;
    /// Whether it has [`Simd::add_pairs`].
    const HAS_INT16_DOT: bool = false;
    /// The number of tokens for which [`Simd::dot`] is fastest: 1 or 4.
    const DOT_TOKENS: usize;
    /// The prefetch distance for a stream of weights, in bytes. It was tuned on Zen 5.
    const PREFETCH: usize = 4096;
    /// The number of strips whose reads a thread interleaves when memory bandwidth is the limit.
    const STREAMS: usize = 1;

    type F: Floats<Ints = Self::I>;
    type I: Ints<Floats = Self::F>;

    /// Runs `work` with the instruction set enabled. Mark the closure `#[inline(always)]`.
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T;

    fn splat(self, x: f32) -> Self::F;
    fn splat_int(self, x: i32) -> Self::I;
    fn load(self, from: &[f32]) -> Self::F;
    fn load_f16(self, from: &[u8]) -> Self::F;
    fn load_i8(self, from: &[u8]) -> Self::I;
    fn load_u16(self, from: &[u8]) -> Self::I;
    fn load_words(self, from: &[u8]) -> Self::I;

    /// Rounds `x * factor`, which must be between -127 and 127, to bytes.
    #[inline(always)]
    fn quantize_block(self, x: &[f32; BLOCK], factor: Self::F) -> [i32; BLOCK / 4] {
        let mut bytes = [0u8; BLOCK];
        for (x, bytes) in (x.chunks_exact(Self::LANES)).zip(bytes.chunks_exact_mut(Self::LANES)) {
            (self.load(x) * factor).round().store_i8(bytes);
        }
        bytemuck::cast(bytes)
    }

    /// Returns, for each of `T` tokens and `R` vectors of rows, the sum over `part` of
    /// `(level - zero) * x`. A lane of `levels` is a quad of one row, in the [`Levels`] of the
    /// scheme.
    fn dot<K: ConstScheme, const T: usize>(
        self,
        levels: &[[Self::I; 8]; R],
        x: &[Int8Block; T],
        part: BlockPart,
    ) -> [[Self::I; R]; T];

    /// Like [`Simd::dot`], for whole blocks of 8-bit levels, which would overflow 16-bit sums. It
    /// exists only where [`Simd::SUMS_IN_I16`] is true.
    fn dot_widened<const T: usize>(
        self,
        _: &[[Self::I; 8]; R],
        _: &[Int16Block; T],
    ) -> [[Self::I; R]; T] {
        unreachable!("only for pairs")
    }

    /// Adds to each lane of `sum` the dot product of the two `i16` in that lane of `a` and of `b`.
    fn add_pairs(self, _sum: Self::I, _a: Self::I, _b: Self::I) -> Self::I {
        unreachable!("only with an int16 dot product")
    }

    /// Prefetches the cache line at `offset`, which may lie past the end of `data`.
    #[inline(always)]
    fn prefetch(self, data: &[u8], offset: usize) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch cannot fault, whatever its address.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(data.as_ptr().wrapping_add(offset).cast());
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = (data, offset);
    }
}

pub trait Floats:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    type Ints;
    /// Computes `self * a + b`.
    fn mul_add(self, a: Self, b: Self) -> Self;
    /// If `other` is NaN, so is the result.
    fn min(self, other: Self) -> Self;
    fn max(self, other: Self) -> Self;
    fn sqrt(self) -> Self;
    /// Computes `if self < bound { below } else { otherwise }` in each lane.
    fn if_below(self, bound: Self, below: Self, otherwise: Self) -> Self;
    /// Takes lanes from `self` and `other` in turn, and keeps their bits.
    fn interleave(self, other: Self) -> [Self; 2];
    /// Rounds to the nearest integer, with ties to even.
    fn round(self) -> Self::Ints;
    fn sum(self) -> f32;
    fn reduce_max(self) -> f32;
    fn store(self, to: &mut [f32]);
    fn store_f16(self, to: &mut [u8]);
}

pub trait Ints:
    Copy + Add<Output = Self> + BitAnd<Output = Self> + BitOr<Output = Self> + BitXor<Output = Self>
{
    type Floats;
    fn shift_left(self, bits: u32) -> Self;
    /// A logical shift, which shifts in zeros.
    fn shift_right(self, bits: u32) -> Self;
    /// An arithmetic shift, which shifts in copies of the sign bit.
    fn shift_right_signed(self, bits: u32) -> Self;
    /// Replaces each byte, which is below 16, by its entry in `table`.
    fn look_up(self, table: &[u8; 16]) -> Self;
    /// Replaces each lane of an even number of vectors by its entry in a codebook. An index wraps.
    fn gather(vectors: &mut [Self], points: Points);
    fn to_floats(self) -> Self::Floats;
    fn bits_as_floats(self) -> Self::Floats;
    /// Stores each lane, which is between -127 and 127, as a byte.
    fn store_i8(self, to: &mut [u8]);
}

/// Implements operators on a vector type by the intrinsics of the same meaning.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! operators {
    ($vector:ident: $($trait:ident $method:ident $intrinsic:ident),*) => {$(
        impl std::ops::$trait for $vector {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                // SAFETY: a vector can only be made through the value that proves that the
                // processor has the instruction set.
                Self(unsafe { $intrinsic(self.0, other.0) })
            }
        }
    )*};
}

/// Defines methods whose bodies are intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($parameters:tt)*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name($($parameters)*) $(-> $result)? {
            // SAFETY: `self` proves that the processor has the instruction set, or is a vector made
            // through such a proof. Pointers come from `first` and `first_mut`, which check the
            // length.
            unsafe { $body }
        }
    )*};
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use {intrinsics, operators};

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
fn first<T, U>(slice: &[T], len: usize) -> *const U {
    slice[..len].as_ptr().cast()
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
fn first_mut<T, U>(slice: &mut [T], len: usize) -> *mut U {
    slice[..len].as_mut_ptr().cast()
}

/// Returns a mask that keeps any index inside `table`.
#[inline(always)]
fn last_index(table: &[u32]) -> i32 {
    (table.len() as i32 - 1).max(0)
}

/// Returns the initial accumulator of a dot product, which cancels the zero point of the weights.
#[inline(always)]
fn zero_offset<S: Simd, K: ConstScheme>(s: S, x: &Int8Block, part: BlockPart) -> S::I {
    match const { Levels::of(&K::SCHEME).zero.checked_ilog2() } {
        Some(bits) => s.splat_int(x.offsets[part as usize]).shift_left(bits),
        None => s.splat_int(0),
    }
}

/// [`Simd::dot`] for an instruction that adds the products of four unsigned and four signed bytes.
/// Its `R * T` independent chains hide that instruction's latency.
#[cfg(any(target_arch = "x86_64", target_arch = "wasm32"))]
#[inline(always)]
fn chained_dots<S: Simd, K: ConstScheme, const T: usize>(
    s: S,
    levels: &[[S::I; 8]; R],
    x: &[Int8Block; T],
    part: BlockPart,
    add: impl Fn(S::I, S::I, S::I) -> S::I,
) -> [[S::I; R]; T] {
    let mut sums = [[s.splat_int(0); R]; T];
    for (sums, x) in sums.iter_mut().zip(x) {
        *sums = [zero_offset::<S, K>(s, x, part); R];
    }
    for quad in part.quads() {
        for (sums, x) in sums.iter_mut().zip(x) {
            let x = s.splat_int(x.quads[quad]);
            for (sum, levels) in sums.iter_mut().zip(levels) {
                *sum = add(*sum, levels[quad], x);
            }
        }
    }
    sums
}
