//! The input of a matrix product, in the order in which the strip kernels read it.
//!
//! A *panel* is up to [`PANEL`] rows that meet the same matrix, stored `[block][row]`: a strip is
//! unpacked one block at a time, and each block is used for all the panel's rows.

use bytemuck::Zeroable;
use kiln_formats::quant::{BLOCK, FLOAT_STEP};

use crate::simd::{Floats, Quantized, Simd};

/// Enough rows to make unpacking a small cost, and few enough for their sums to stay in L1.
pub const PANEL: usize = 64;

pub type FloatBlock = [f32; FLOAT_STEP];

/// Rounds a block to bytes, with its largest magnitude at 127.
#[inline(always)]
pub fn quantize<S: Simd>(s: S, x: &[f32; BLOCK]) -> Quantized {
    let zero = s.splat(0.0);
    // `poison` turns NaN if any number is not finite, which rounding to bytes would hide.
    let (mut largest, mut poison) = (zero, zero);
    for x in x.chunks_exact(S::LANES) {
        let x = s.load(x);
        (largest, poison) = (largest.max(x.max(zero - x)), x.mul_add(zero, poison));
    }
    let infinite = s.splat(f32::INFINITY);
    let largest = poison
        .if_below(infinite, largest, infinite)
        .greatest()
        .max(1e-30);

    let mut block = Quantized::zeroed();
    block.quads = s.round_to_quads(x, s.splat(127.0 / largest));
    // Each half's sums of the first and of the last two bytes of its quads, negated.
    let mut halves = [[0; 2]; 2];
    for (half, quads) in halves.iter_mut().zip(block.quads.as_chunks::<4>().0) {
        // Lifted to unsigned bytes, both pairs can be added at once in a word.
        const LOW: i32 = 0x00ff_00ff;
        let mut pairs = 0;
        for quad in quads {
            let lifted = quad ^ i32::from_ne_bytes([0x80; 4]);
            pairs += (lifted & LOW) + (lifted >> 8 & LOW);
        }
        *half = [8 * 128 - (pairs & 0xffff), 8 * 128 - (pairs >> 16)];
    }
    let whole = [halves[0][0] + halves[1][0], halves[0][1] + halves[1][1]];
    for (part, [first, last]) in [whole, halves[0], halves[1]].into_iter().enumerate() {
        block.offsets[part] = match S::PAIRS {
            true => first & 0xffff | last << 16,
            false => first + last,
        };
        block.negated_sums[part] = (first + last) as f32;
    }
    block.scale = largest * (1.0 / 127.0);
    block
}

#[inline(always)]
pub fn float_block(x: &[f32]) -> FloatBlock {
    x.try_into().unwrap_or_else(|_| {
        let mut padded = FloatBlock::default();
        padded[..x.len()].copy_from_slice(x);
        padded
    })
}
