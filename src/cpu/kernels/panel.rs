//! The input of a matmul, packed in the order in which the strip kernels read it.
//!
//! A *panel* is up to [`PANEL`] rows that are multiplied by the same matrix, stored `[block][row]`:
//! a strip is unpacked one block at a time, and each block is used for all the panel's rows.

use bytemuck::Zeroable;
use kiln_formats::quant::{BLOCK, FLOAT_STEP};

use crate::simd::{Floats, Int8Block, Simd};

/// The most rows in a panel: enough to amortise unpacking the weights, and few enough for their
/// sums to stay in L1.
pub const PANEL: usize = 64;

pub type FloatBlock = [f32; FLOAT_STEP];

/// Quantises a block to int8, scaled so that its largest magnitude becomes 127.
#[inline(always)]
pub fn quantize<S: Simd>(s: S, x: &[f32; BLOCK]) -> Int8Block {
    let zero = s.splat(0.0);
    // `poison` becomes NaN if any element is not finite, which quantising would otherwise hide.
    let (mut amax, mut poison) = (zero, zero);
    for x in x.chunks_exact(S::LANES) {
        let x = s.load(x);
        (amax, poison) = (amax.max(x.max(zero - x)), x.mul_add(zero, poison));
    }
    let infinite = s.splat(f32::INFINITY);
    let amax = poison
        .if_below(infinite, amax, infinite)
        .reduce_max()
        .max(1e-30);

    let mut block = Int8Block::zeroed();
    block.quads = s.quantize_block(x, s.splat(127.0 / amax));
    // For each half of the block, the negated sums of the first two and of the last two bytes of
    // its quads.
    let mut halves = [[0; 2]; 2];
    for (half, quads) in halves.iter_mut().zip(block.quads.as_chunks::<4>().0) {
        // Once the bytes are biased to be unsigned, both pairs can be added at once in one word.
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
        block.offsets[part] = match S::SUMS_IN_I16 {
            true => first & 0xffff | last << 16,
            false => first + last,
        };
        block.negated_sums[part] = (first + last) as f32;
    }
    block.scale = amax * (1.0 / 127.0);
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
