//! AVX2 with FMA and F16C: nearly every x86 processor since 2013. Intel's since Alder Lake
//! also have AVX-VNNI, an int8 dot product of the same width.

use std::arch::x86_64::*;

use super::*;

#[derive(Clone, Copy)]
pub struct Avx2<const VNNI: bool>(());

#[derive(Clone, Copy)]
pub struct F(__m256);

#[derive(Clone, Copy)]
pub struct I(__m256i);

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        present.then_some(Self(()))
    }

    intrinsics! {
        // Pairs of products, as 16-bit sums. Wide levels would overflow those, so they lose their
        // zero point and hand their signs to the activations.
        fn pair_products(self, levels: I, x: I, is_wide: bool) -> __m256i {
            if is_wide {
                let signed = _mm256_xor_si256(levels.0, _mm256_set1_epi8(i8::MIN));
                _mm256_maddubs_epi16(_mm256_abs_epi8(signed), _mm256_sign_epi8(x.0, signed))
            } else {
                _mm256_maddubs_epi16(levels.0, x.0)
            }
        }
        fn add_pairs(self, a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi16(a, b) }
        fn widen_pairs(self, pairs: __m256i) -> I {
            I(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
        }
    }
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    const LANES: usize = 8;
    const ROOMY: bool = false;
    const NARROW_DOTS: bool = !VNNI;
    const DOT_TOKENS: usize = if VNNI { 4 } else { 2 };
    type F = F;
    type I = I;

    #[inline(always)]
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
        fn enabled<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        #[inline(never)]
        fn with_vnni<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `detect` found these features.
        unsafe {
            if const { VNNI } {
                with_vnni(work)
            } else {
                enabled(work)
            }
        }
    }

    intrinsics! {
        fn splat(self, x: f32) -> F { F(_mm256_set1_ps(x)) }
        fn splat_int(self, x: i32) -> I { I(_mm256_set1_epi32(x)) }
        fn load(self, from: &[f32]) -> F { F(_mm256_loadu_ps(first(from, 8))) }
        fn load_words(self, from: &[u8]) -> I { I(_mm256_loadu_si256(first(from, 32))) }
        fn load_f16(self, from: &[u8]) -> F { F(_mm256_cvtph_ps(_mm_loadu_si128(first(from, 16)))) }
        fn load_i8(self, from: &[u8]) -> I {
            I(_mm256_cvtepi8_epi32(_mm_loadu_si64(first(from, 8))))
        }
        fn load_u16(self, from: &[u8]) -> I {
            I(_mm256_cvtepu16_epi32(_mm_loadu_si128(first(from, 16))))
        }
    }

    #[inline(always)]
    fn dot<const R: usize, const T: usize, const BITS: usize>(
        self,
        levels: &[[I; 8]; R],
        zero_log2: Option<u32>,
        x: &[Quantized; T],
        part: Part,
    ) -> [[I; R]; T] {
        if const { VNNI } {
            let add = |sum: I, levels: I, x: I| {
                // SAFETY: `self` is the proof.
                I(unsafe { _mm256_dpbusd_avx_epi32(sum.0, levels.0, x.0) })
            };
            return chained_dots(self, levels, zero_log2, x, part, add);
        }
        let is_wide = BITS > 6;
        // This many quads of pairs can be added before 16 bits overflow.
        let run = if is_wide { 1 } else { 128 >> BITS };
        let quads = part.quads();
        let mut sums = [[self.splat_int(0); R]; T];
        for (sums, x) in sums.iter_mut().zip(x) {
            for (sum, levels) in sums.iter_mut().zip(levels) {
                *sum = zero_offset(self, zero_log2.filter(|_| !is_wide), x, part);
                let mut pairs = self.splat_int(0).0;
                for quad in quads.clone() {
                    let x = self.splat_int(x.quads[quad]);
                    pairs = self.add_pairs(pairs, self.pair_products(levels[quad], x, is_wide));
                    if (quad + 1) % run == 0 || quad + 1 == quads.end {
                        *sum = *sum + self.widen_pairs(pairs);
                        pairs = self.splat_int(0).0;
                    }
                }
            }
        }
        sums
    }
}

operators!(F: Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);
operators!(I: Add add _mm256_add_epi32, BitAnd bitand _mm256_and_si256, BitOr bitor _mm256_or_si256,
    BitXor bitxor _mm256_xor_si256);

impl Floats for F {
    type Ints = I;

    intrinsics! {
        fn mul_add(self, a: F, b: F) -> F { F(_mm256_fmadd_ps(self.0, a.0, b.0)) }
        fn min(self, other: F) -> F { F(_mm256_min_ps(self.0, other.0)) }
        fn max(self, other: F) -> F { F(_mm256_max_ps(self.0, other.0)) }
        fn if_below(self, bound: F, below: F, otherwise: F) -> F {
            F(_mm256_blendv_ps(otherwise.0, below.0, _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, bound.0)))
        }
        fn round(self) -> I { I(_mm256_cvtps_epi32(self.0)) }
        fn sum(self) -> f32 { self.fold(|a, b| _mm_add_ps(a, b)) }
        fn greatest(self) -> f32 { self.fold(|a, b| _mm_max_ps(a, b)) }
        fn store(self, to: &mut [f32]) { _mm256_storeu_ps(first_mut(to, 8), self.0) }
        fn store_f16(self, to: &mut [u8]) {
            let halves = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0);
            _mm_storeu_si128(first_mut(to, 16), halves)
        }
    }
}

impl F {
    intrinsics! {
        fn fold(self, join: impl Fn(__m128, __m128) -> __m128) -> f32 {
            let x = join(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let x = join(x, _mm_movehl_ps(x, x));
            _mm_cvtss_f32(join(x, _mm_movehdup_ps(x)))
        }
    }
}

impl Ints for I {
    type Floats = F;

    intrinsics! {
        fn shift_left(self, bits: u32) -> I {
            I(_mm256_sllv_epi32(self.0, _mm256_set1_epi32(bits as i32)))
        }
        fn shift_right(self, bits: u32) -> I {
            I(_mm256_srlv_epi32(self.0, _mm256_set1_epi32(bits as i32)))
        }
        fn shift_right_signed(self, bits: u32) -> I {
            I(_mm256_srav_epi32(self.0, _mm256_set1_epi32(bits as i32)))
        }
        fn look_up(self, table: &[u8; 16]) -> I {
            let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(first(table, 16)));
            I(_mm256_shuffle_epi8(table, self.0))
        }
        fn gather(self, table: &[u32]) -> I {
            let indices = _mm256_and_si256(self.0, _mm256_set1_epi32(last_index(table)));
            I(_mm256_i32gather_epi32::<4>(first(table, 1), indices))
        }
        fn to_floats(self) -> F { F(_mm256_cvtepi32_ps(self.0)) }
        fn bits_as_floats(self) -> F { F(_mm256_castsi256_ps(self.0)) }
        fn store_i8(self, to: &mut [u8]) {
            let (low, high) = (_mm256_castsi256_si128(self.0), _mm256_extracti128_si256::<1>(self.0));
            let shorts = _mm_packs_epi32(low, high);
            _mm_storeu_si64(first_mut(to, 8), _mm_packs_epi16(shorts, shorts))
        }
    }
}
