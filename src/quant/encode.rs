//! Turns floats into the formats that Kiln writes.

use half::{bf16, f16};

use super::{BF16, F16, F32, Format, Q8_0};

#[derive(Debug)]
pub struct Encoder {
    pub format: &'static Format,
    /// GGUF's `general.file_type` for a model that is mostly in this format.
    pub file_type: u32,
    /// The greatest magnitude that stays finite.
    pub largest: f32,
    encode: fn(&[f32], &mut [u8]),
}

impl Encoder {
    pub const ALL: [&Self; 4] = [&Self::Q8_0, &Self::F16, &Self::BF16, &Self::F32];

    pub const Q8_0: Self = Self {
        format: &Q8_0,
        file_type: 7,
        largest: 127.0 * f16::MAX.to_f32_const(),
        encode: q8_0,
    };
    pub const F16: Self = Self {
        format: &F16,
        file_type: 1,
        largest: f16::MAX.to_f32_const(),
        encode: |from, to| narrow(from, to, |x| f16::from_f32(x).to_le_bytes()),
    };
    pub const BF16: Self = Self {
        format: &BF16,
        file_type: 32,
        largest: bf16::MAX.to_f32_const(),
        encode: |from, to| narrow(from, to, |x| bf16::from_f32(x).to_le_bytes()),
    };
    pub const F32: Self = Self {
        format: &F32,
        file_type: 0,
        largest: f32::MAX,
        encode: |from, to| narrow(from, to, f32::to_le_bytes),
    };

    /// The name as users write it: `Q8_0`.
    pub fn tag(&self) -> String {
        self.format.name.to_ascii_uppercase()
    }

    /// Encodes whole blocks.
    pub fn encode(&self, weights: &[f32], out: &mut [u8]) {
        assert_eq!(out.len(), self.format.bytes(weights.len()));
        (self.encode)(weights, out);
    }
}

fn narrow<const N: usize>(weights: &[f32], out: &mut [u8], write: impl Fn(f32) -> [u8; N]) {
    for (out, &weight) in out.as_chunks_mut().0.iter_mut().zip(weights) {
        *out = write(weight);
    }
}

/// Rounds as ggml does, so that the two write the same bytes.
fn q8_0(weights: &[f32], out: &mut [u8]) {
    let blocks = out.as_chunks_mut::<34>().0;
    for (weights, block) in weights.as_chunks::<32>().0.iter().zip(blocks) {
        let scale = weights.iter().fold(0f32, |most, x| most.max(x.abs())) / 127.0;
        let inverse = if scale > 0.0 { scale.recip() } else { 0.0 };
        block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
        for (code, weight) in block[2..].iter_mut().zip(weights) {
            *code = round(weight * inverse).cast_unsigned();
        }
    }
}

/// `f32::round`, which is a library call for each value on baseline x86-64.
fn round(x: f32) -> i8 {
    (x + 0.5f32.next_down().copysign(x)) as i8
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encoded(encoder: &Encoder, weights: &[f32]) -> Vec<u8> {
        let mut out = vec![0xaa; encoder.format.bytes(weights.len())];
        encoder.encode(weights, &mut out);
        out
    }

    #[test]
    fn q8_0_scales_the_largest_weight_to_127_and_rounds_halves_away_from_zero() {
        let mut weights = [0.0; 64];
        weights[..6].copy_from_slice(&[-254.0, 1.0, -1.0, 1f32.next_down(), 5.0, 100.0]);
        let mut expected = [0; 68];
        expected[..8].copy_from_slice(&[0x00, 0x40, 0x81, 1, 0xff, 0, 3, 50]);
        assert_eq!(encoded(&Encoder::Q8_0, &weights), expected);
    }

    #[test]
    fn floats_are_little_endian() {
        assert_eq!(encoded(&Encoder::F32, &[-1.5]), [0, 0, 0xc0, 0xbf]);
        assert_eq!(encoded(&Encoder::BF16, &[-1.5]), [0xc0, 0xbf]);
        assert_eq!(encoded(&Encoder::F16, &[-1.5]), [0x00, 0xbe]);
    }
}
