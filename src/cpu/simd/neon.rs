//! NEON, which every 64-bit Arm processor has, with the best of its three int8 dot products.
//!
//! Rust has no stable intrinsics for `sdot` and `smmla`, so those are assembly.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::*;

/// `I8MM` requires `DOTPROD`.
#[derive(Clone, Copy)]
pub struct Neon<const DOTPROD: bool, const I8MM: bool>(());

#[derive(Clone, Copy)]
pub struct F(float32x4_t);

#[derive(Clone, Copy)]
pub struct I(int32x4_t);

impl<const DOTPROD: bool, const I8MM: bool> Neon<DOTPROD, I8MM> {
    pub fn detect() -> Option<Self> {
        let has_dotprod = !DOTPROD || is_aarch64_feature_detected!("dotprod");
        let has_i8mm = !I8MM || is_aarch64_feature_detected!("i8mm");
        (has_dotprod && has_i8mm).then_some(Self(()))
    }

    intrinsics! {
        // The instructions take signed bytes, so the zero point of 8-bit levels is subtracted here.
        fn signed(self, levels: I, is_wide: bool) -> int32x4_t {
            veorq_s32(levels.0, vdupq_n_s32(i32::from(is_wide) * 0x8080_8080_u32 as i32))
        }

        fn add_quad(self, sum: I, levels: int32x4_t, x: &Int8Block, quad: usize) -> I {
            if DOTPROD {
                let four = vld1q_s32(first(&x.quads[quad / 4 * 4..], 4));
                I(match quad % 4 {
                    0 => sdot::<0>(sum.0, levels, four),
                    1 => sdot::<1>(sum.0, levels, four),
                    2 => sdot::<2>(sum.0, levels, four),
                    _ => sdot::<3>(sum.0, levels, four),
                })
            } else {
                let levels = vreinterpretq_s8_s32(levels);
                let x = vreinterpretq_s8_s32(vdupq_n_s32(x.quads[quad]));
                let low = vmull_s8(vget_low_s8(levels), vget_low_s8(x));
                I(vpadalq_s16(sum.0, vpaddq_s16(low, vmull_high_s8(levels, x))))
            }
        }

        // Computes the dot products of two tokens. `smmla` multiplies two rows of eight bytes by
        // two others.
        fn two_tokens(
            self,
            levels: &[I; 8],
            is_wide: bool,
            x: &[Int8Block; 2],
            part: BlockPart,
        ) -> [I; 2] {
            let (mut left, mut right) = (vdupq_n_s32(0), vdupq_n_s32(0));
            for quad in part.quads().step_by(2) {
                let [a, b] = [&x[0].quads[quad..], &x[1].quads[quad..]];
                let x = vcombine_s32(vld1_s32(first(a, 2)), vld1_s32(first(b, 2)));
                let a = self.signed(levels[quad], is_wide);
                let b = self.signed(levels[quad + 1], is_wide);
                left = smmla(left, x, vzip1q_s32(a, b));
                right = smmla(right, x, vzip2q_s32(a, b));
            }
            [
                I(vcombine_s32(vget_low_s32(left), vget_low_s32(right))),
                I(vcombine_s32(vget_high_s32(left), vget_high_s32(right))),
            ]
        }
    }
}

#[target_feature(enable = "dotprod")]
#[inline]
fn sdot<const LANE: usize>(mut sum: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.4b[{}]", inout(vreg) sum, in(vreg) a, in(vreg) b,
            const LANE, options(pure, nomem, nostack, preserves_flags));
    }
    sum
}

#[target_feature(enable = "i8mm")]
#[inline]
fn smmla(mut sum: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!("smmla {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags));
    }
    sum
}

impl<const DOTPROD: bool, const I8MM: bool> Simd for Neon<DOTPROD, I8MM> {
    const LANES: usize = 4;
    const HAS_32_REGISTERS: bool = true;
    const DOT_TOKENS: usize = 4;
    type F = F;
    type I = I;

    #[inline(always)]
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "dotprod,i8mm")]
        #[inline(never)]
        fn with_i8mm<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        #[target_feature(enable = "dotprod")]
        #[inline(never)]
        fn with_dotprod<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        if const { I8MM } {
            // SAFETY: `detect` found these features.
            unsafe { with_i8mm(work) }
        } else if const { DOTPROD } {
            // SAFETY: as above.
            unsafe { with_dotprod(work) }
        } else {
            Portable.vectorize(work)
        }
    }

    intrinsics! {
        fn splat(self, x: f32) -> F { F(vdupq_n_f32(x)) }
        fn splat_int(self, x: i32) -> I { I(vdupq_n_s32(x)) }
        fn load(self, from: &[f32]) -> F { F(vld1q_f32(first(from, 4))) }
        fn load_words(self, from: &[u8]) -> I { I(vreinterpretq_s32_u8(vld1q_u8(first(from, 16)))) }
        fn load_f16(self, from: &[u8]) -> F {
            F(vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(first(from, 8)))))
        }
        fn load_i8(self, from: &[u8]) -> I {
            let bytes = vdup_n_u32(first::<_, u32>(from, 4).read_unaligned());
            I(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u32(bytes)))))
        }
        fn load_u16(self, from: &[u8]) -> I {
            I(vreinterpretq_s32_u32(vmovl_u16(vreinterpret_u16_u8(vld1_u8(first(from, 8))))))
        }
        fn prefetch(self, data: &[u8], offset: usize) {
            let address = data.as_ptr().wrapping_add(offset);
            asm!("prfm pldl1keep, [{}]", in(reg) address,
                options(readonly, nostack, preserves_flags))
        }
    }

    #[inline(always)]
    fn dot<K: ConstScheme, const T: usize>(
        self,
        levels: &[[I; 8]; R],
        x: &[Int8Block; T],
        part: BlockPart,
    ) -> [[I; R]; T] {
        let is_wide = const { Levels::of(&K::SCHEME).is_wide() };
        let mut sums = [[self.splat_int(0); R]; T];
        if !is_wide {
            for (sums, x) in sums.iter_mut().zip(x) {
                *sums = [zero_offset::<Self, K>(self, x, part); R];
            }
        }
        if I8MM && T.is_multiple_of(2) {
            for ([one, other], x) in sums.as_chunks_mut().0.iter_mut().zip(x.as_chunks().0) {
                for (r, levels) in levels.iter().enumerate() {
                    let [a, b] = self.two_tokens(levels, is_wide, x, part);
                    (one[r], other[r]) = (one[r] + a, other[r] + b);
                }
            }
            return sums;
        }
        for quad in part.quads() {
            for (sums, x) in sums.iter_mut().zip(x) {
                for (sum, levels) in sums.iter_mut().zip(levels) {
                    *sum = self.add_quad(*sum, self.signed(levels[quad], is_wide), x, quad);
                }
            }
        }
        sums
    }
}

operators!(F: Add add vaddq_f32, Sub sub vsubq_f32, Mul mul vmulq_f32, Div div vdivq_f32);
operators!(I: Add add vaddq_s32, BitAnd bitand vandq_s32, BitOr bitor vorrq_s32,
    BitXor bitxor veorq_s32);

impl Floats for F {
    type Ints = I;

    intrinsics! {
        fn mul_add(self, a: F, b: F) -> F { F(vfmaq_f32(b.0, self.0, a.0)) }
        fn min(self, other: F) -> F { F(vminq_f32(self.0, other.0)) }
        fn max(self, other: F) -> F { F(vmaxq_f32(self.0, other.0)) }
        fn sqrt(self) -> F { F(vsqrtq_f32(self.0)) }
        fn if_below(self, bound: F, below: F, otherwise: F) -> F {
            F(vbslq_f32(vcltq_f32(self.0, bound.0), below.0, otherwise.0))
        }
        fn interleave(self, other: F) -> [F; 2] {
            [F(vzip1q_f32(self.0, other.0)), F(vzip2q_f32(self.0, other.0))]
        }
        fn round(self) -> I { I(vcvtnq_s32_f32(self.0)) }
        fn sum(self) -> f32 { vaddvq_f32(self.0) }
        fn reduce_max(self) -> f32 { vmaxvq_f32(self.0) }
        fn store(self, to: &mut [f32]) { vst1q_f32(first_mut(to, 4), self.0) }
        fn store_f16(self, to: &mut [u8]) {
            vst1_u8(first_mut(to, 8), vreinterpret_u8_f16(vcvt_f16_f32(self.0)))
        }
    }
}

impl Ints for I {
    type Floats = F;

    intrinsics! {
        fn shift_left(self, bits: u32) -> I { I(vshlq_s32(self.0, vdupq_n_s32(bits as i32))) }
        fn shift_right(self, bits: u32) -> I {
            let right = vdupq_n_s32(-(bits as i32));
            I(vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(self.0), right)))
        }
        fn shift_right_signed(self, bits: u32) -> I {
            I(vshlq_s32(self.0, vdupq_n_s32(-(bits as i32))))
        }
        fn look_up(self, table: &[u8; 16]) -> I {
            let codes = vreinterpretq_u8_s32(self.0);
            I(vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(first(table, 16)), codes)))
        }
        fn gather(vectors: &mut [I], points: Points) {
            let table = points.entries();
            for vector in vectors {
                let mut lanes = [0; 4];
                vst1q_s32(first_mut(&mut lanes, 4), vector.0);
                let entries = lanes.map(|index: i32| table[(index & last_index(table)) as usize]);
                vector.0 = vld1q_s32(first(&entries, 4));
            }
        }
        fn to_floats(self) -> F { F(vcvtq_f32_s32(self.0)) }
        fn bits_as_floats(self) -> F { F(vreinterpretq_f32_s32(self.0)) }
        fn store_i8(self, to: &mut [u8]) {
            let shorts = vmovn_s32(self.0);
            let bytes = vreinterpret_u32_s8(vmovn_s16(vcombine_s16(shorts, shorts)));
            first_mut::<_, u32>(to, 4).write_unaligned(vget_lane_u32::<0>(bytes))
        }
    }
}
