//! AVX2 with FMA and F16C: nearly every x86 processor since 2013. Intel's since Alder Lake
//! also have AVX-VNNI, an int8 dot product of the same width.

use std::arch::x86_64::*;

use super::*;

#[derive(Clone, Copy)]
pub struct Avx2<const VNNI: bool>(());

#[derive(Clone, Copy)]
pub struct F(__m256);

#[derive(Clone, Copy)]
pub struct I(pub(super) __m256i);

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        present.then_some(Self(()))
    }
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    const LANES: usize = 8;
    const HAS_32_REGISTERS: bool = false;
    const SUMS_IN_I16: bool = !VNNI;
    const HAS_INT16_DOT: bool = true;
    const DOT_TOKENS: usize = 4;
    // Tuned on Zen 3, where four streams bring a third more from memory than one.
    const PREFETCH: usize = 512;
    const STREAMS: usize = 4;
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
        fn add_pairs(self, sum: I, a: I, b: I) -> I {
            I(match VNNI {
                true => _mm256_dpwssd_avx_epi32(sum.0, a.0, b.0),
                false => _mm256_add_epi32(sum.0, _mm256_madd_epi16(a.0, b.0)),
            })
        }
        fn quantize_block(self, x: &[f32; BLOCK], factor: F) -> [i32; BLOCK / 4] {
            let mut ints = [_mm256_setzero_si256(); 4];
            for (ints, x) in ints.iter_mut().zip(x.chunks_exact(8)) {
                *ints = (self.load(x) * factor).round().0;
            }
            let [a, b, c, d] = ints;
            // Packing works within each 128-bit half of a vector, which leaves the quads out of
            // order.
            let bytes = _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
            let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
            bytemuck::cast(_mm256_permutevar8x32_epi32(bytes, order))
        }
        fn load_u16(self, from: &[u8]) -> I {
            I(_mm256_cvtepu16_epi32(_mm_loadu_si128(first(from, 16))))
        }
    }

    #[inline(always)]
    fn dot<K: ConstScheme, const T: usize>(
        self,
        levels: &[[I; 8]; R],
        x: &[Int8Block; T],
        part: BlockPart,
    ) -> [[I; R]; T] {
        if const { VNNI } {
            let add = |sum: I, levels: I, x: I| {
                // SAFETY: `self` proves that the processor has AVX-VNNI.
                I(unsafe { _mm256_dpbusd_avx_epi32(sum.0, levels.0, x.0) })
            };
            chained_dots::<Self, K, T>(self, levels, x, part, add)
        } else {
            self.dot_in_pairs::<K, T>(levels, x, part)
        }
    }

    #[inline(always)]
    fn dot_widened<const T: usize>(self, levels: &[[I; 8]; R], x: &[Int16Block; T]) -> [[I; R]; T] {
        self.dot_winograd(levels, x)
    }
}

operators!(F: Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps,
    Div div _mm256_div_ps);
operators!(I: Add add _mm256_add_epi32, BitAnd bitand _mm256_and_si256, BitOr bitor _mm256_or_si256,
    BitXor bitxor _mm256_xor_si256);

impl Floats for F {
    type Ints = I;

    intrinsics! {
        fn mul_add(self, a: F, b: F) -> F { F(_mm256_fmadd_ps(self.0, a.0, b.0)) }
        fn min(self, other: F) -> F { F(_mm256_min_ps(self.0, other.0)) }
        fn max(self, other: F) -> F { F(_mm256_max_ps(self.0, other.0)) }
        fn sqrt(self) -> F { F(_mm256_sqrt_ps(self.0)) }
        fn if_below(self, bound: F, below: F, otherwise: F) -> F {
            F(_mm256_blendv_ps(otherwise.0, below.0, _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, bound.0)))
        }
        fn interleave(self, other: F) -> [F; 2] {
            let (a, b) = (_mm256_unpacklo_ps(self.0, other.0), _mm256_unpackhi_ps(self.0, other.0));
            [F(_mm256_permute2f128_ps::<0x20>(a, b)), F(_mm256_permute2f128_ps::<0x31>(a, b))]
        }
        fn round(self) -> I { I(_mm256_cvtps_epi32(self.0)) }
        fn sum(self) -> f32 { self.fold(|a, b| _mm_add_ps(a, b)) }
        fn reduce_max(self) -> f32 { self.fold(|a, b| _mm_max_ps(a, b)) }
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
        // Eight loads beat the gather instruction on AMD's processors, and on Intel's since the fix
        // for Downfall. Volatile reads keep the compiler from extracting the lanes instead.
        fn gather(vectors: &mut [I], points: Points) {
            let table = points.entries();
            let (mask, table) = (_mm256_set1_epi32(last_index(table)), first::<_, i32>(table, 1));
            for vector in vectors.iter_mut() {
                vector.0 = _mm256_and_si256(vector.0, mask);
            }
            for vector in vectors {
                let pairs = (&raw const *vector).cast::<u64>();
                let entry = |index: u64| _mm256_set1_epi32(*table.add(index as u32 as usize));
                let mut twos = [vector.0; 4];
                for (at, two) in twos.iter_mut().enumerate() {
                    let pair = pairs.add(at).read_volatile();
                    *two =
                        _mm256_blend_epi32::<0xaa>(opaque(entry(pair)), opaque(entry(pair >> 32)));
                }
                let low = _mm256_blend_epi32::<0x0c>(twos[0], twos[1]);
                let high = _mm256_blend_epi32::<0xc0>(twos[2], twos[3]);
                vector.0 = _mm256_blend_epi32::<0xf0>(low, high);
            }
        }
        fn to_floats(self) -> F { F(_mm256_cvtepi32_ps(self.0)) }
        fn bits_as_floats(self) -> F { F(_mm256_castsi256_ps(self.0)) }
        fn store_i8(self, to: &mut [u8]) {
            let low = _mm256_castsi256_si128(self.0);
            let high = _mm256_extracti128_si256::<1>(self.0);
            let shorts = _mm_packs_epi32(low, high);
            _mm_storeu_si64(first_mut(to, 8), _mm_packs_epi16(shorts, shorts))
        }
    }
}

/// An optimisation barrier. It hides where a vector came from, so that the compiler keeps the
/// instructions as they are written, and in that order.
#[target_feature(enable = "avx2")]
#[inline]
pub(super) fn opaque(mut vector: __m256i) -> __m256i {
    // SAFETY: the assembly is empty.
    unsafe {
        std::arch::asm!("/* {} */", inout(ymm_reg) vector,
            options(nomem, nostack, preserves_flags));
    }
    vector
}
