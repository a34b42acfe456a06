//! AVX-512 with VNNI: Zen 4 and later, and Intel's servers since Cascade Lake.

use std::arch::x86_64::*;

use kiln_formats::quant::FoldedEntries;

use super::*;

#[derive(Clone, Copy)]
pub struct Avx512(());

#[derive(Clone, Copy)]
pub struct F(__m512);

#[derive(Clone, Copy)]
pub struct I(__m512i);

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = Avx2::<false>::detect().is_some()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        present.then_some(Self(()))
    }
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const HAS_32_REGISTERS: bool = true;
    const HAS_INT16_DOT: bool = true;
    const DOT_TOKENS: usize = 4;
    type F = F;
    type I = I;

    #[inline(always)]
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        #[inline(never)]
        fn enabled<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `detect` found these features.
        unsafe { enabled(work) }
    }

    intrinsics! {
        fn splat(self, x: f32) -> F { F(_mm512_set1_ps(x)) }
        fn splat_int(self, x: i32) -> I { I(_mm512_set1_epi32(x)) }
        fn load(self, from: &[f32]) -> F { F(_mm512_loadu_ps(first(from, 16))) }
        fn load_words(self, from: &[u8]) -> I { I(_mm512_loadu_si512(first(from, 64))) }
        fn load_f16(self, from: &[u8]) -> F {
            F(_mm512_cvtph_ps(_mm256_loadu_si256(first(from, 32))))
        }
        fn load_i8(self, from: &[u8]) -> I {
            I(_mm512_cvtepi8_epi32(_mm_loadu_si128(first(from, 16))))
        }
        fn add_pairs(self, sum: I, a: I, b: I) -> I { I(dpwssd(sum.0, a.0, b.0)) }
        fn load_u16(self, from: &[u8]) -> I {
            I(_mm512_cvtepu16_epi32(_mm256_loadu_si256(first(from, 32))))
        }
    }

    #[inline(always)]
    fn dot<K: ConstScheme, const T: usize>(
        self,
        levels: &[[I; 8]; R],
        x: &[Int8Block; T],
        part: BlockPart,
    ) -> [[I; R]; T] {
        // SAFETY: `self` proves that the processor has AVX-512 VNNI.
        let add = |sum: I, levels: I, x: I| I(unsafe { _mm512_dpbusd_epi32(sum.0, levels.0, x.0) });
        chained_dots::<Self, K, T>(self, levels, x, part, add)
    }
}

/// The compiler would split the intrinsic into a multiplication and an addition, for a latency that
/// many independent sums hide anyway.
#[target_feature(enable = "avx512f,avx512vnni")]
#[inline]
fn dpwssd(mut sum: __m512i, a: __m512i, b: __m512i) -> __m512i {
    // SAFETY: the instruction touches only these registers.
    unsafe {
        std::arch::asm!("vpdpwssd {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags));
    }
    sum
}

operators!(F: Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps,
    Div div _mm512_div_ps);
operators!(I: Add add _mm512_add_epi32, BitAnd bitand _mm512_and_si512, BitOr bitor _mm512_or_si512,
    BitXor bitxor _mm512_xor_si512);

impl Floats for F {
    type Ints = I;

    intrinsics! {
        fn mul_add(self, a: F, b: F) -> F { F(_mm512_fmadd_ps(self.0, a.0, b.0)) }
        fn min(self, other: F) -> F { F(_mm512_min_ps(self.0, other.0)) }
        fn max(self, other: F) -> F { F(_mm512_max_ps(self.0, other.0)) }
        fn sqrt(self) -> F { F(_mm512_sqrt_ps(self.0)) }
        fn if_below(self, bound: F, below: F, otherwise: F) -> F {
            let is_below = _mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, bound.0);
            F(_mm512_mask_blend_ps(is_below, otherwise.0, below.0))
        }
        fn interleave(self, other: F) -> [F; 2] {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            let low = _mm512_permutex2var_ps(self.0, low, other.0);
            [F(low), F(_mm512_permutex2var_ps(self.0, high, other.0))]
        }
        fn round(self) -> I { I(_mm512_cvtps_epi32(self.0)) }
        fn sum(self) -> f32 { self.fold(|a, b| _mm512_add_ps(a, b)) }
        fn reduce_max(self) -> f32 { self.fold(|a, b| _mm512_max_ps(a, b)) }
        fn store(self, to: &mut [f32]) { _mm512_storeu_ps(first_mut(to, 16), self.0) }
        fn store_f16(self, to: &mut [u8]) {
            let halves = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0);
            _mm256_storeu_si256(first_mut(to, 32), halves)
        }
    }
}

impl F {
    intrinsics! {
        fn fold(self, join: impl Fn(__m512, __m512) -> __m512) -> f32 {
            let x = join(self.0, _mm512_shuffle_f32x4::<0b01_00_11_10>(self.0, self.0));
            let x = join(x, _mm512_shuffle_f32x4::<0b10_11_00_01>(x, x));
            let x = join(x, _mm512_permute_ps::<0b01_00_11_10>(x));
            _mm512_cvtss_f32(join(x, _mm512_permute_ps::<0b10_11_00_01>(x)))
        }
    }
}

impl Ints for I {
    type Floats = F;

    intrinsics! {
        fn shift_left(self, bits: u32) -> I {
            I(_mm512_sllv_epi32(self.0, _mm512_set1_epi32(bits as i32)))
        }
        fn shift_right(self, bits: u32) -> I {
            I(_mm512_srlv_epi32(self.0, _mm512_set1_epi32(bits as i32)))
        }
        fn shift_right_signed(self, bits: u32) -> I {
            I(_mm512_srav_epi32(self.0, _mm512_set1_epi32(bits as i32)))
        }
        fn look_up(self, table: &[u8; 16]) -> I {
            let table = _mm512_broadcast_i32x4(_mm_loadu_si128(first(table, 16)));
            I(_mm512_shuffle_epi8(table, self.0))
        }
        // A permute looks 32 indices up in 64 entries. On Zen 5 that beats the gather instruction for
        // up to 1,024 entries.
        fn gather(vectors: &mut [I], points: Points) {
            let FoldedEntries { entries, mask, shift } = points.folded();
            let (wrap, mask) = (_mm512_set1_epi32(entries.len() as i32 - 1), I(_mm512_set1_epi32(mask.into())));
            if entries.len() > 1024 {
                for vector in vectors {
                    let indices = _mm512_and_si512(vector.0, wrap);
                    vector.0 = _mm512_i32gather_epi32::<4>(indices, first(points.entries(), entries.len()));
                }
                return;
            }
            for [low, high] in vectors.as_chunks_mut().0 {
                let indices = ((*low & I(wrap)) | (*high & I(wrap)).shift_left(16)).0;
                let is_odd = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(64));
                let is_upper = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(128));
                let mut found = indices;
                for (page, entries) in entries.as_chunks::<256>().0.iter().enumerate() {
                    let mut parts = [indices; 4];
                    for (part, entries) in parts.iter_mut().zip(entries.as_chunks::<64>().0) {
                        let [a, b] = [&entries[..32], &entries[32..]];
                        let (a, b) = (_mm512_loadu_si512(first(a, 32)), _mm512_loadu_si512(first(b, 32)));
                        *part = _mm512_permutex2var_epi16(a, indices, b);
                    }
                    let own = _mm512_mask_blend_epi16(
                        is_upper,
                        _mm512_mask_blend_epi16(is_odd, parts[0], parts[1]),
                        _mm512_mask_blend_epi16(is_odd, parts[2], parts[3]),
                    );
                    let start = _mm512_set1_epi16(256 * page as i16);
                    found = _mm512_mask_blend_epi16(_mm512_cmpge_epu16_mask(indices, start), found, own);
                }
                for (vector, x) in [(low, I(found)), (high, I(found).shift_right(16))] {
                    *vector = (x & mask) | (x.shift_right(shift) & mask).shift_left(16);
                }
            }
        }
        fn to_floats(self) -> F { F(_mm512_cvtepi32_ps(self.0)) }
        fn bits_as_floats(self) -> F { F(_mm512_castsi512_ps(self.0)) }
        fn store_i8(self, to: &mut [u8]) {
            _mm_storeu_si128(first_mut(to, 16), _mm512_cvtepi32_epi8(self.0))
        }
    }
}
