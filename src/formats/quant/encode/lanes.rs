//! Sixteen floats with arithmetic lane by lane, which the compiler turns into vector instructions.
//!
//! Nothing here fuses or reorders, so every processor computes the same bits.

use std::ops::{Add, AddAssign, Div, Mul, Neg, Sub};

pub const LANES: usize = 16;

/// Adding this to a float rounds it to an integer: the sum has no bits left for a fraction, and its
/// lowest bits are the rounded addend.
pub const ROUNDER: f32 = (3 << 22) as f32;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct F32x16(pub [f32; LANES]);

impl From<f32> for F32x16 {
    #[inline(always)]
    fn from(x: f32) -> Self {
        Self([x; LANES])
    }
}

impl F32x16 {
    pub const ZERO: Self = Self([0.0; LANES]);

    #[inline(always)]
    fn zip(mut self, other: impl Into<Self>, combine: impl Fn(f32, f32) -> f32) -> Self {
        let other = other.into();
        for lane in 0..LANES {
            self.0[lane] = combine(self.0[lane], other.0[lane]);
        }
        self
    }

    #[inline(always)]
    pub fn map(self, change: impl Fn(f32) -> f32) -> Self {
        self.zip(self, |x, _| change(x))
    }

    /// Gives `other` if either is NaN, as does [`Self::max`].
    #[inline(always)]
    pub fn min(self, other: impl Into<Self>) -> Self {
        self.zip(other, |a, b| if a < b { a } else { b })
    }

    #[inline(always)]
    pub fn max(self, other: impl Into<Self>) -> Self {
        self.zip(other, |a, b| if a > b { a } else { b })
    }

    /// Computes `if self > bound { above } else { otherwise }` in each lane.
    #[inline(always)]
    pub fn select_if_above(self, bound: impl Into<Self>, above: Self, mut otherwise: Self) -> Self {
        let bound = bound.into();
        for lane in 0..LANES {
            let (above, other) = (above.0[lane], otherwise.0[lane]);
            let is_above = self.0[lane] > bound.0[lane];
            otherwise.0[lane] = if is_above { above } else { other };
        }
        otherwise
    }

    /// Rounds to the nearest integer from `least` to `most`. NaN gives `least`.
    #[inline(always)]
    pub fn round_clamped(self, least: f32, most: f32) -> Self {
        self.max(least).min(most) + ROUNDER - ROUNDER
    }

    /// Returns `1 / self`, or 0 in the lanes where that is not finite.
    #[inline(always)]
    pub fn inverse(self) -> Self {
        (self.map(f32::abs)).select_if_above(f32::MIN_POSITIVE, self.map(f32::recip), Self::ZERO)
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident),*) => {$(
        impl<T: Into<Self>> $trait<T> for F32x16 {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: T) -> Self {
                self.zip(other, f32::$method)
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl AddAssign for F32x16 {
    #[inline(always)]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Neg for F32x16 {
    type Output = Self;
    #[inline(always)]
    fn neg(self) -> Self {
        self.map(f32::neg)
    }
}

/// Counts through `0..len`, for a loop over [`F32x16`]. The barrier keeps the compiler from
/// vectorising across the loop's iterations instead of across the lanes, which takes gathers and is
/// several times slower.
#[inline(always)]
pub fn unvectorized_range(len: usize) -> impl Iterator<Item = usize> {
    (0..len).inspect(|_| std::hint::black_box(()))
}

/// Transposes a matrix whose sides are powers of two, and overwrites both buffers to do it. Each
/// perfect shuffle of the two halves moves one bit of an element's index from the top to the
/// bottom, and is a loop that vectorises on any processor.
#[inline(always)]
pub fn transpose<'a, T: Copy>(mut from: &'a mut [T], rows: usize, spare: &'a mut [T]) -> &'a [T] {
    let mut to = &mut spare[..from.len()];
    for _ in 0..rows.ilog2() {
        let (top, bottom) = from.split_at(from.len() / 2);
        for ((pair, &a), &b) in to.as_chunks_mut().0.iter_mut().zip(top).zip(bottom) {
            *pair = [a, b];
        }
        (from, to) = (to, from);
    }
    from
}

/// Runs `work` with the widest vectors that this processor has. Only what is inlined into `work`
/// gains from them, so mark it and all that it calls `#[inline(always)]`.
pub fn vectorized(work: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn avx512(work: impl FnOnce()) {
            work();
        }
        #[target_feature(enable = "avx2")]
        fn avx2(work: impl FnOnce()) {
            work();
        }
        if is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
        {
            // SAFETY: the features were just found, and each implies `avx512f`.
            return unsafe { avx512(work) };
        } else if is_x86_feature_detected!("avx2") {
            // SAFETY: the feature was just found.
            return unsafe { avx2(work) };
        }
    }
    work();
}
