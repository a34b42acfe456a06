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
mod portable;

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Sub};

use kiln_formats::quant::{BLOCK, Known};

pub use dot::{Levels, Part, Quantized, R, Widened};
#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};

/// The most lanes that any instruction set has.
pub const MAX_LANES: usize = 16;

/// Loads and stores use the start of their slice, and panic if it is too short.
pub trait Simd: Copy + Send + Sync + 'static {
    const LANES: usize;
    /// Whether there are 32 vector registers, and not 16. It decides the tile sizes.
    const ROOMY: bool;
    /// Whether [`Simd::dot`] sums in two halves of 16 bits.
    const PAIRS: bool = false;
    /// How many tokens [`Simd::dot`] takes best: 1 or 4.
    const DOT_TOKENS: usize;
    /// How far ahead a stream of weights is requested, in bytes. Tuned on Zen 5.
    const PREFETCH: usize = 4096;
    /// How many strips a thread reads by turns, when memory is the limit.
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

    /// `x * factor`, which is between -127 and 127, as bytes.
    #[inline(always)]
    fn round_to_quads(self, x: &[f32; BLOCK], factor: Self::F) -> [i32; BLOCK / 4] {
        let mut bytes = [0u8; BLOCK];
        for (x, bytes) in (x.chunks_exact(Self::LANES)).zip(bytes.chunks_exact_mut(Self::LANES)) {
            (self.load(x) * factor).round().store_i8(bytes);
        }
        bytemuck::cast(bytes)
    }

    /// For each of `T` tokens and `R` vectors of rows, the sum over `part` of `(level - zero) * x`.
    /// A lane of `levels` is a quad of one row, in the [`Levels`] of the scheme.
    fn dot<K: Known, const T: usize>(
        self,
        levels: &[[Self::I; 8]; R],
        x: &[Quantized; T],
        part: Part,
    ) -> [[Self::I; R]; T];

    /// The same for whole blocks of 8-bit levels, if there are [`Simd::PAIRS`], which those overflow.
    fn dot_widened<const T: usize>(
        self,
        _: &[[Self::I; 8]; R],
        _: &[Widened; T],
    ) -> [[Self::I; R]; T] {
        unreachable!("only for pairs")
    }

    /// Asks for the cache line at `offset`, which may lie past the end of `data`.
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
    /// `self * a + b`
    fn mul_add(self, a: Self, b: Self) -> Self;
    /// If `other` is NaN, so is the result.
    fn min(self, other: Self) -> Self;
    fn max(self, other: Self) -> Self;
    /// `if self < bound { below } else { otherwise }`
    fn if_below(self, bound: Self, below: Self, otherwise: Self) -> Self;
    /// To the nearest integer, ties to even.
    fn round(self) -> Self::Ints;
    fn sum(self) -> f32;
    fn greatest(self) -> f32;
    fn store(self, to: &mut [f32]);
    fn store_f16(self, to: &mut [u8]);
}

pub trait Ints:
    Copy + Add<Output = Self> + BitAnd<Output = Self> + BitOr<Output = Self> + BitXor<Output = Self>
{
    type Floats;
    fn shift_left(self, bits: u32) -> Self;
    /// Shifts zeros in.
    fn shift_right(self, bits: u32) -> Self;
    /// Shifts copies of the sign in.
    fn shift_right_signed(self, bits: u32) -> Self;
    /// Replaces each byte, which is below 16, by its entry in `table`.
    fn look_up(self, table: &[u8; 16]) -> Self;
    /// Replaces each lane by its entry in `table`, whose length is a power of two; an index wraps.
    fn gather(vectors: &mut [Self], table: &[u32]);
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
                // SAFETY: only the instruction set's proof makes a vector.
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
            // SAFETY: `self` is the instruction set's proof, or a vector that it made. Pointers
            // come from `first` and `first_mut`, which check the length.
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

/// An index that is masked with this lies inside `table`.
#[inline(always)]
fn last_index(table: &[u32]) -> i32 {
    (table.len() as i32 - 1).max(0)
}

/// What a dot product starts from, so that it ends without the zero point.
#[inline(always)]
fn zero_offset<S: Simd, K: Known>(s: S, x: &Quantized, part: Part) -> S::I {
    match const { Levels::of(&K::SCHEME).zero.checked_ilog2() } {
        Some(bits) => s.splat_int(x.offsets[part as usize]).shift_left(bits),
        None => s.splat_int(0),
    }
}

/// [`Simd::dot`] for an instruction that adds the products of four unsigned and four signed bytes.
/// Its `R * T` independent chains hide that instruction's latency.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn chained_dots<S: Simd, K: Known, const T: usize>(
    s: S,
    levels: &[[S::I; 8]; R],
    x: &[Quantized; T],
    part: Part,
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
