//! The inverse of each writable format's `unpack`.

use half::f16;

use crate::quant::kquants::{Q2K, Q3K, Q4K, Q5K, Q6K};
use crate::quant::simple::{Q4_0, Q4_1, Q5_0, Q5_1};
use crate::quant::tables::{Iq4Nl, Iq4Xs};
use crate::quant::{BlockFormat, SuperBlock};

pub(super) trait Pack: BlockFormat {
    /// The least and the greatest scale that a group can have.
    const GROUP_SCALES: (f32, f32) = (1.0, 1.0);
    /// Writes all `BYTES` bytes of `block`.
    fn pack(super_block: &SuperBlock, block: &mut [u8]);
}

impl Pack for Q4_0 {
    #[inline(always)]
    fn pack(super_block: &SuperBlock, block: &mut [u8]) {
        put_f16(super_block.scale, block, 0);
        put_bits(&super_block.codes, 0..4, 16, &mut block[2..18]);
    }
}

impl Pack for Q4_1 {
    #[inline(always)]
    fn pack(super_block: &SuperBlock, block: &mut [u8]) {
        put_f16(super_block.scale, block, 0);
        put_f16(-super_block.min, block, 2);
        put_bits(&super_block.codes, 0..4, 16, &mut block[4..20]);
    }
}

impl Pack for Q5_0 {
    #[inline(always)]
    fn pack(super_block: &SuperBlock, block: &mut [u8]) {
        put_f16(super_block.scale, block, 0);
        put_bits(&super_block.codes, 4..5, 1, &mut block[2..6]);
        put_bits(&super_block.codes, 0..4, 16, &mut block[6..22]);
    }
}

impl Pack for Q5_1 {
    #[inline(always)]
    fn pack(super_block: &SuperBlock, block: &mut [u8]) {
        put_f16(super_block.scale, block, 0);
        put_f16(-super_block.min, block, 2);
        put_bits(&super_block.codes, 4..5, 1, &mut block[4..8]);
        put_bits(&super_block.codes, 0..4, 16, &mut block[8..24]);
    }
}

impl Pack for Q2K {
    const GROUP_SCALES: (f32, f32) = (0.0, 15.0);

    #[inline(always)]
    fn pack(super_block: &SuperBlock, block: &mut [u8]) {
        block[..16].copy_from_slice(&super_block.groups[0]);
        put_bits(&super_block.codes, 0..2, 32, &mut block[16..80]);
        put_f16(super_block.scale, block, 80);
        put_f16(super_block.min, block, 82);
    }
}

impl Pack for Q3K {
    const GROUP_SCALES: (f32, f32) = (-32.0, 31.0);

    #[inline(always)]
    fn pack(super_block: &SuperBlock, block: &mut [u8]) {
        put_bits(&super_block.codes, 2..3, 32, &mut block[..32]);
        put_bits(&super_block.codes, 0..2, 32, &mut block[32..96]);
        let scales = super_block.groups[0].map(|scale| scale.wrapping_add(32));
        put_bits(&scales, 0..4, 8, &mut block[96..104]);
        put_bits(&scales, 4..6, 4, &mut block[104..108]);
        put_f16(super_block.scale, block, 108);
    }
}

impl Pack for Q4K {
    const GROUP_SCALES: (f32, f32) = (0.0, 63.0);

    #[inline(always)]
    fn pack(super_block: &SuperBlock, block: &mut [u8]) {
        put_scales_and_mins(super_block, block);
        put_bits(&super_block.codes, 0..4, 32, &mut block[16..144]);
    }
}

impl Pack for Q5K {
    const GROUP_SCALES: (f32, f32) = (0.0, 63.0);

    #[inline(always)]
    fn pack(super_block: &SuperBlock, block: &mut [u8]) {
        put_scales_and_mins(super_block, block);
        put_bits(&super_block.codes, 4..5, 32, &mut block[16..48]);
        put_bits(&super_block.codes, 0..4, 32, &mut block[48..176]);
    }
}

impl Pack for Q6K {
    const GROUP_SCALES: (f32, f32) = (-128.0, 127.0);

    #[inline(always)]
    fn pack(super_block: &SuperBlock, block: &mut [u8]) {
        put_bits(&super_block.codes, 0..4, 64, &mut block[..128]);
        put_bits(&super_block.codes, 4..6, 32, &mut block[128..192]);
        block[192..208].copy_from_slice(&super_block.groups[0]);
        put_f16(super_block.scale, block, 208);
    }
}

impl Pack for Iq4Nl {
    #[inline(always)]
    fn pack(super_block: &SuperBlock, block: &mut [u8]) {
        Q4_0::pack(super_block, block);
    }
}

impl Pack for Iq4Xs {
    const GROUP_SCALES: (f32, f32) = (-32.0, 31.0);

    #[inline(always)]
    fn pack(super_block: &SuperBlock, block: &mut [u8]) {
        put_f16(super_block.scale, block, 0);
        let scales = super_block.groups[0].map(|scale| scale.wrapping_add(32));
        put_bits(&scales, 4..6, 1, &mut block[2..4]);
        put_bits(&scales, 0..4, 1, &mut block[4..8]);
        put_bits(&super_block.codes, 0..4, 16, &mut block[8..136]);
    }
}

#[inline(always)]
fn put_scales_and_mins(super_block: &SuperBlock, block: &mut [u8]) {
    put_f16(super_block.scale, block, 0);
    put_f16(super_block.min, block, 2);
    let [scales, mins] = &super_block.groups;
    for g in 0..4 {
        block[4 + g] = (scales[g + 4] >> 4) << 6 | scales[g];
        block[8 + g] = (mins[g + 4] >> 4) << 6 | mins[g];
        block[12 + g] = mins[g + 4] << 4 | scales[g + 4] & 15;
    }
}

#[inline(always)]
fn put_f16(number: f16, block: &mut [u8], at: usize) {
    block[at..at + 2].copy_from_slice(&number.to_le_bytes());
}

/// Fills `bytes` with the given `bits` of each code, in the arrangement that `fields` reads.
#[inline(always)]
fn put_bits(codes: &[u8], bits: std::ops::Range<usize>, run: usize, bytes: &mut [u8]) {
    let (width, fields) = (bits.len(), 8 / bits.len());
    for (bytes, codes) in bytes
        .chunks_exact_mut(run)
        .zip(codes.chunks_exact(run * fields))
    {
        for (i, byte) in bytes.iter_mut().enumerate() {
            let field = |field| (codes[field * run + i] >> bits.start) & ((1 << width) - 1);
            *byte = (0..fields).fold(0, |byte, f| byte | field(f) << (f * width));
        }
    }
}
