//! Turns floats into the formats that Kiln writes.
//!
//! One [`search`] fits a [`SuperBlock`](super::SuperBlock) for any scheme, and a format only says
//! how to [`pack`] it. Q8_0 and the floats are rounded without a search, to the same bytes as
//! ggml's.

mod lanes;
mod pack;
mod search;
#[cfg(test)]
mod tests;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{BF16, F16, F32, FORMATS, Format, Q8_0, kquants, simple, tables};
use lanes::{ROUNDER, vectorized};

#[derive(Debug)]
pub struct Encoder {
    pub format: &'static Format,
    /// The greatest magnitude that the format can represent.
    largest: f32,
    encode: fn(&[f32], Option<&[f32]>, &mut [u8]),
}

impl Encoder {
    pub const F32: Self = Self {
        format: &F32,
        largest: f32::MAX,
        encode: |from, _, to| narrow(from, to, f32::to_le_bytes),
    };
    pub const F16: Self = Self {
        format: &F16,
        largest: f16::MAX.to_f32_const(),
        encode: |from, _, to| halves(from, to),
    };
    pub const BF16: Self = Self {
        format: &BF16,
        largest: bf16::MAX.to_f32_const(),
        encode: |from, _, to| narrow(from, to, |x| bf16::from_f32(x).to_le_bytes()),
    };
    pub const Q8_0: Self = Self {
        format: &Q8_0,
        largest: 127.0 * f16::MAX.to_f32_const(),
        encode: |from, _, to| {
            vectorized(
                #[inline(always)]
                || q8_0(from, to),
            )
        },
    };
    pub const Q4_0: Self = Self::searching::<simple::Q4_0>("q4_0");
    pub const Q4_1: Self = Self::searching::<simple::Q4_1>("q4_1");
    pub const Q5_0: Self = Self::searching::<simple::Q5_0>("q5_0");
    pub const Q5_1: Self = Self::searching::<simple::Q5_1>("q5_1");
    pub const Q2_K: Self = Self::searching::<kquants::Q2K>("q2_k");
    pub const Q3_K: Self = Self::searching::<kquants::Q3K>("q3_k");
    pub const Q4_K: Self = Self::searching::<kquants::Q4K>("q4_k");
    pub const Q5_K: Self = Self::searching::<kquants::Q5K>("q5_k");
    pub const Q6_K: Self = Self::searching::<kquants::Q6K>("q6_k");
    pub const IQ4_NL: Self = Self::searching::<tables::Iq4Nl>("iq4_nl");
    pub const IQ4_XS: Self = Self::searching::<tables::Iq4Xs>("iq4_xs");

    const fn searching<F: pack::Pack>(name: &str) -> Self {
        let mut index = 0;
        while !FORMATS[index].name.eq_ignore_ascii_case(name) {
            index += 1;
        }
        Self {
            format: FORMATS[index],
            largest: f16::MAX.to_f32_const(),
            encode: |from, importance, to| {
                vectorized(
                    #[inline(always)]
                    || search::encode::<F>(from, importance, to),
                )
            },
        }
    }

    /// The encoder of every format that Kiln writes.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        [
            &Self::F32,
            &Self::F16,
            &Self::BF16,
            &Self::Q8_0,
            &Self::Q4_0,
            &Self::Q4_1,
            &Self::Q5_0,
            &Self::Q5_1,
            &Self::Q2_K,
            &Self::Q3_K,
            &Self::Q4_K,
            &Self::Q5_K,
            &Self::Q6_K,
            &Self::IQ4_NL,
            &Self::IQ4_XS,
        ]
        .into_iter()
    }

    pub fn of(format: &Format) -> Option<&'static Self> {
        Self::all().find(|encoder| encoder.format == format)
    }

    /// The name as users write it: `Q8_0`.
    pub fn tag(&self) -> String {
        self.format.name.to_ascii_uppercase()
    }

    /// Refuses weights that the format cannot represent. The error is worded to follow "the tensor
    /// has".
    pub fn check(&self, weights: &[f32]) -> Result<(), String> {
        // NaN fails the comparison too. Without an early exit, the loop is vectorised.
        let fits = |all, weight: &f32| all & (weight.abs() <= self.largest);
        if weights.iter().fold(true, fits) {
            Ok(())
        } else if weights.iter().all(|weight| weight.is_finite()) {
            Err(format!("weights too large for {}; use BF16", self.tag()))
        } else {
            Err("NaN or infinite weights; use another copy of the model".into())
        }
    }

    /// Encodes whole blocks. It is fastest with some thousands of weights at a time.
    pub fn encode(&self, weights: &[f32], out: &mut [u8]) {
        self.encode_weighted(weights, None, out);
    }

    /// `importance` says what a squared error in each weight costs, in any unit.
    pub fn encode_weighted(&self, weights: &[f32], importance: Option<&[f32]>, out: &mut [u8]) {
        assert_eq!(out.len(), self.format.bytes(weights.len()));
        (self.encode)(weights, importance, out);
    }
}

fn narrow<const N: usize>(weights: &[f32], out: &mut [u8], write: impl Fn(f32) -> [u8; N]) {
    for (out, &weight) in out.as_chunks_mut().0.iter_mut().zip(weights) {
        *out = write(weight);
    }
}

/// `half` uses vector instructions only for whole slices, which have to be aligned.
fn halves(weights: &[f32], out: &mut [u8]) {
    match bytemuck::try_cast_slice_mut::<_, f16>(out) {
        Ok(out) => out.convert_from_f32_slice(weights),
        Err(_) => narrow(weights, out, |x| f16::from_f32(x).to_le_bytes()),
    }
}

#[inline(always)]
fn q8_0(weights: &[f32], out: &mut [u8]) {
    let blocks = out.as_chunks_mut::<34>().0;
    for (weights, block) in weights.as_chunks::<32>().0.iter().zip(blocks) {
        // Magnitudes are ordered as their bits are, and a maximum of integers vectorises.
        let amax = weights
            .iter()
            .fold(0, |most, x| x.abs().to_bits().max(most));
        let scale = f32::from_bits(amax) / 127.0;
        let inverse = if scale.is_normal() {
            scale.recip()
        } else {
            0.0
        };
        block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
        for (code, weight) in block[2..].iter_mut().zip(weights) {
            *code = search::byte(round(weight * inverse));
        }
    }
}

/// Does what `f32::round` does, without the library call for each value that it takes on baseline
/// x86-64.
#[inline(always)]
fn round(x: f32) -> f32 {
    let (to_even, half) = (x + ROUNDER - ROUNDER, 0.5f32.copysign(x));
    if x - to_even == half {
        x + half
    } else {
        to_even
    }
}
