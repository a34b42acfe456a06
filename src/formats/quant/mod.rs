//! Weight formats: what a GGUF stores, and the layouts that the kernels read.
//!
//! A quantised format is a [`Scheme`] and one function that unpacks a block of the file into a
//! [`SuperBlock`]. Decoding and repacking follow from those two, and no kernel names a format.
//! Block geometries, ids and tables are constants of the GGUF formats, defined by ggml.

mod codebook;
mod encode;
mod iquants;
mod kquants;
mod layout;
mod row;
mod scheme;
mod simple;
mod super_block;
mod tables;
mod ternary;
#[cfg(test)]
mod tests;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

pub use codebook::{Codebook, FoldedEntries, Points, SIGN_BITS, Signs};
pub use encode::Encoder;
pub use layout::{FLOAT_STEP, Layout, Striping};
pub use row::Row;
pub use scheme::{ConstScheme, GroupScale, Scheme, Specialize, SuperBlockScale};
pub use super_block::{BLOCK, SuperBlock};

macro_rules! formats {
    ($($id:literal $name:literal $format:ty,)*) => {
        static FORMATS: &[&Format] = &[&F32, &F16, &BF16, $(&Format::of::<$format>($id, $name)),*];

        impl Scheme {
            /// Calls `work` with this scheme as a type parameter. The scheme must be that of some
            /// format.
            pub fn specialize<W: Specialize>(&self, work: W) -> W::Output {
                $(if *self == <$format>::SCHEME {
                    return work.to::<SchemeOf<$format>>();
                })*
                unreachable!("no format has this scheme")
            }
        }
    };
}

formats! {
    8 "q8_0" simple::Q8_0,
    2 "q4_0" simple::Q4_0,
    3 "q4_1" simple::Q4_1,
    6 "q5_0" simple::Q5_0,
    7 "q5_1" simple::Q5_1,
    10 "q2_k" kquants::Q2K,
    11 "q3_k" kquants::Q3K,
    12 "q4_k" kquants::Q4K,
    13 "q5_k" kquants::Q5K,
    14 "q6_k" kquants::Q6K,
    20 "iq4_nl" tables::Iq4Nl,
    23 "iq4_xs" tables::Iq4Xs,
    19 "iq1_s" iquants::Iq1S,
    29 "iq1_m" iquants::Iq1M,
    16 "iq2_xxs" iquants::Iq2Xxs,
    17 "iq2_xs" iquants::Iq2Xs,
    22 "iq2_s" iquants::Iq2S,
    18 "iq3_xxs" iquants::Iq3Xxs,
    21 "iq3_s" iquants::Iq3S,
    34 "tq1_0" ternary::Tq1_0,
    35 "tq2_0" ternary::Tq2_0,
    39 "mxfp4" tables::Mxfp4,
    40 "nvfp4" tables::Nvfp4,
    41 "q1_0" simple::Q1_0,
    42 "q2_0" simple::Q2_0,
}

pub static F32: Format = Format::float(0, "f32", Float::F32);
pub static F16: Format = Format::float(1, "f16", Float::F16);
pub static BF16: Format = Format::float(30, "bf16", Float::BF16);
/// OCP's 8-bit float. Its scale, if it has one, is a tensor of its own.
pub static F8_E4M3: Format = Format::float(43, "f8_e4m3", Float::E4M3);
/// Tensors of integers, such as a table of experts. Kernels see them as f32, which is exact up to
/// 2^24.
static INTEGERS: [Format; 3] = [
    Format::integer::<1>(24, "i8"),
    Format::integer::<2>(25, "i16"),
    Format::integer::<4>(26, "i32"),
];
pub static Q8_0: Format = Format::of::<simple::Q8_0>(8, "q8_0");
/// Ollama's first gpt-oss files use an id that ggml had retired. It is no type of GGUF, so
/// [`Format::all`] leaves it out.
static OLLAMA_MXFP4: Format = Format::of::<tables::AdjacentMxfp4>(4, "mxfp4_ollama");

/// A tensor type of GGUF.
#[derive(Debug)]
pub struct Format {
    pub id: u32,
    pub name: &'static str,
    /// The number of weights in one block of the file.
    pub block_len: usize,
    pub block_bytes: usize,
    pub encoding: Encoding,
    decode: fn(&[u8], &mut [f32]),
    pack: layout::PackRow,
}

/// How weights are represented, apart from where each bit lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Encoding {
    Float(Float),
    Coded(Scheme),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Float {
    F32,
    F16,
    BF16,
    E4M3,
}

impl Float {
    pub const fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::E4M3 => 1,
        }
    }
}

/// A quantised format of the file.
trait BlockFormat {
    const SCHEME: Scheme;
    const BYTES: usize;
    /// Fills the fields of `super_block` that `SCHEME` uses, from `BYTES` bytes.
    fn unpack(block: &[u8], super_block: &mut SuperBlock);
}

struct SchemeOf<F>(std::marker::PhantomData<F>);

impl<F: BlockFormat + 'static> ConstScheme for SchemeOf<F> {
    const SCHEME: Scheme = F::SCHEME;
}

impl Format {
    const fn of<F: BlockFormat>(id: u32, name: &'static str) -> Self {
        Self {
            id,
            name,
            block_len: F::SCHEME.super_block_len,
            block_bytes: F::BYTES,
            encoding: Encoding::Coded(F::SCHEME),
            decode: decode_blocks::<F>,
            pack: layout::pack_blocks::<F>,
        }
    }

    const fn float(id: u32, name: &'static str, float: Float) -> Self {
        Self {
            id,
            name,
            block_len: 1,
            block_bytes: float.bytes(),
            encoding: Encoding::Float(float),
            decode: match float {
                Float::F32 => |from, to| widen(from, to, f32::from_le_bytes),
                Float::F16 => widen_halves,
                Float::BF16 => |from, to| widen(from, to, |b| bf16::from_le_bytes(b).to_f32()),
                Float::E4M3 => |from, to| widen(from, to, e4m3),
            },
            pack: match float {
                Float::F32 => layout::pack_floats::<4>,
                Float::F16 | Float::BF16 => layout::pack_floats::<2>,
                Float::E4M3 => layout::pack_floats::<1>,
            },
        }
    }

    const fn integer<const N: usize>(id: u32, name: &'static str) -> Self {
        Self {
            block_bytes: N,
            decode: |from, to| widen(from, to, integer::<N>),
            pack: layout::pack_integers::<N>,
            ..Self::float(id, name, Float::F32)
        }
    }

    pub fn is_integer(&self) -> bool {
        INTEGERS.contains(self)
    }

    pub fn all() -> impl Iterator<Item = &'static Self> {
        FORMATS.iter().copied()
    }

    fn readable() -> impl Iterator<Item = &'static Self> {
        Self::all()
            .chain([&F8_E4M3, &OLLAMA_MXFP4])
            .chain(&INTEGERS)
    }

    pub fn from_id(id: u32) -> Option<&'static Self> {
        Self::readable().find(|format| format.id == id)
    }

    pub fn from_name(name: &str) -> Option<&'static Self> {
        Self::readable().find(|format| format.name.eq_ignore_ascii_case(name))
    }

    /// The size of `len` weights, which must be whole blocks.
    pub fn bytes(&self, len: usize) -> usize {
        len / self.block_len * self.block_bytes
    }

    /// Decodes whole blocks, exactly.
    pub fn decode(&self, bytes: &[u8], out: &mut [f32]) {
        assert_eq!(bytes.len(), self.bytes(out.len()));
        (self.decode)(bytes, out);
    }
}

impl PartialEq for Format {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

fn widen<const N: usize>(bytes: &[u8], out: &mut [f32], read: impl Fn([u8; N]) -> f32) {
    for (out, bytes) in out.iter_mut().zip(bytes.as_chunks().0) {
        *out = read(*bytes);
    }
}

fn integer<const N: usize>(bytes: [u8; N]) -> f32 {
    let mut word = [0; 4];
    word[4 - N..].copy_from_slice(&bytes);
    (i32::from_le_bytes(word) >> (32 - 8 * N)) as f32
}

/// The code for NaN, which no valid file has, is read as the number that would be next: 480.
fn e4m3([byte]: [u8; 1]) -> f32 {
    let bits = u16::from(byte & 0x80) << 8 | u16::from(byte & 0x7f) << 7;
    // As an f16, it has the same mantissa under an exponent whose bias is 8 more.
    f16::from_bits(bits).to_f32() * 256.0
}

/// `half` uses vector instructions only for whole slices, which have to be aligned.
fn widen_halves(bytes: &[u8], out: &mut [f32]) {
    match bytemuck::try_cast_slice::<_, f16>(bytes) {
        Ok(halves) => halves.convert_to_f32_slice(out),
        Err(_) => widen(bytes, out, |bytes| f16::from_le_bytes(bytes).to_f32()),
    }
}

fn decode_blocks<F: BlockFormat>(bytes: &[u8], out: &mut [f32]) {
    let mut super_block = SuperBlock::EMPTY;
    let super_blocks = out.chunks_exact_mut(F::SCHEME.super_block_len);
    for (block, out) in bytes.chunks_exact(F::BYTES).zip(super_blocks) {
        F::unpack(block, &mut super_block);
        F::SCHEME.decode(&super_block, out);
    }
}

fn f16_at(bytes: &[u8], at: usize) -> f16 {
    f16::from_le_bytes([bytes[at], bytes[at + 1]])
}

/// Unpacks the arrangement that most formats use. The bytes come in runs of `run`; a run holds the
/// lowest `bits`-wide field of each of its bytes, then the next field of each, and so on.
/// Calls `put` with each code in turn and the field that belongs to it.
#[inline(always)]
fn fields(bytes: &[u8], run: usize, bits: usize, codes: &mut [u8], put: impl Fn(&mut u8, u8)) {
    let runs = codes.chunks_exact_mut(run * 8 / bits);
    for (bytes, codes) in bytes.chunks_exact(run).zip(runs) {
        for (field, codes) in codes.chunks_exact_mut(run).enumerate() {
            for (code, byte) in codes.iter_mut().zip(bytes) {
                put(code, (byte >> (field * bits)) & ((1 << bits) - 1));
            }
        }
    }
}

/// Unpacks the low bits of each code, from the arrangement that [`fields`] describes.
#[inline(always)]
fn low_bits(bytes: &[u8], run: usize, bits: usize, codes: &mut [u8]) {
    fields(bytes, run, bits, codes, |code, field| *code = field);
}

/// Unpacks further bits of each code, from bit `shift` up.
#[inline(always)]
fn high_bits(bytes: &[u8], run: usize, bits: usize, shift: usize, codes: &mut [u8]) {
    fields(bytes, run, bits, codes, |code, field| {
        *code |= field << shift;
    });
}
