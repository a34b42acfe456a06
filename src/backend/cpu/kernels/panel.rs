//! The input of a matrix product, in the order in which the strip kernels read it.
//!
//! A *panel* is up to [`PANEL`] rows that meet the same matrix, stored `[block][row]`: a strip is
//! unpacked one block at a time, and each block is used for all the panel's rows.

use bytemuck::Zeroable;

use crate::backend::cpu::simd::{Floats, Ints, Quantized, Simd};
use crate::quant::{BLOCK, FLOAT_STEP};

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
    let bytes: &mut [u8; BLOCK] = bytemuck::cast_mut(&mut block.quads);
    let inverse = s.splat(127.0 / largest);
    for (x, bytes) in x
        .chunks_exact(S::LANES)
        .zip(bytes.chunks_exact_mut(S::LANES))
    {
        (s.load(x) * inverse).round().store_i8(bytes);
    }
    let mut halves = [0; 2];
    for (half, bytes) in halves.iter_mut().zip(bytes.as_chunks::<{ BLOCK / 2 }>().0) {
        // Summed as unsigned bytes, for which there is one instruction.
        let lifted: u32 = bytes.iter().map(|byte| u32::from(byte ^ 0x80)).sum();
        *half = 128 * bytes.len() as i32 - lifted as i32;
    }
    block.scale = largest * (1.0 / 127.0);
    block.negated_sums = [halves[0] + halves[1], halves[0], halves[1]];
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
