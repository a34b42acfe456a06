//! The K-quants: 256 weights under f16 scales, with an integer scale for each group.

use super::{BlockFormat, GroupScale, Scheme, SuperBlock, f16_at, high_bits, low_bits};

pub struct Q2K;

impl BlockFormat for Q2K {
    const SCHEME: Scheme = Scheme::with_min(2, 256).grouped(16, GroupScale::Nibbles);
    const BYTES: usize = 84;

    fn unpack(block: &[u8], super_block: &mut SuperBlock) {
        super_block.groups[0].copy_from_slice(&block[..16]);
        low_bits(&block[16..80], 32, 2, &mut super_block.codes);
        (super_block.scale, super_block.min) = (f16_at(block, 80), f16_at(block, 82));
    }
}

pub struct Q3K;

impl BlockFormat for Q3K {
    const SCHEME: Scheme = Scheme::symmetric(3, 256).grouped(16, GroupScale::Int);
    const BYTES: usize = 110;

    fn unpack(block: &[u8], super_block: &mut SuperBlock) {
        low_bits(&block[32..96], 32, 2, &mut super_block.codes);
        high_bits(&block[..32], 32, 1, 2, &mut super_block.codes);
        let scales = &mut super_block.groups[0];
        low_bits(&block[96..104], 8, 4, scales);
        high_bits(&block[104..108], 4, 2, 4, scales);
        *scales = scales.map(|scale| scale.wrapping_sub(32));
        super_block.scale = f16_at(block, 108);
    }
}

pub struct Q4K;

impl BlockFormat for Q4K {
    const SCHEME: Scheme = Scheme::with_min(4, 256).grouped(32, GroupScale::IntAndMin);
    const BYTES: usize = 144;

    fn unpack(block: &[u8], super_block: &mut SuperBlock) {
        scales_and_mins(block, super_block);
        low_bits(&block[16..144], 32, 4, &mut super_block.codes);
    }
}

pub struct Q5K;

impl BlockFormat for Q5K {
    const SCHEME: Scheme = Scheme::with_min(5, 256).grouped(32, GroupScale::IntAndMin);
    const BYTES: usize = 176;

    fn unpack(block: &[u8], super_block: &mut SuperBlock) {
        scales_and_mins(block, super_block);
        low_bits(&block[48..176], 32, 4, &mut super_block.codes);
        high_bits(&block[16..48], 32, 1, 4, &mut super_block.codes);
    }
}

pub struct Q6K;

impl BlockFormat for Q6K {
    const SCHEME: Scheme = Scheme::symmetric(6, 256).grouped(16, GroupScale::Int);
    const BYTES: usize = 210;

    fn unpack(block: &[u8], super_block: &mut SuperBlock) {
        low_bits(&block[..128], 64, 4, &mut super_block.codes);
        high_bits(&block[128..192], 32, 2, 4, &mut super_block.codes);
        super_block.groups[0].copy_from_slice(&block[192..208]);
        super_block.scale = f16_at(block, 208);
    }
}

/// Unpacks the header of Q4_K and Q5_K. Groups 0 to 3 have a byte for each 6-bit number; groups 4
/// to 7 have a nibble, and borrow their top two bits from those bytes.
#[inline(always)]
fn scales_and_mins(block: &[u8], super_block: &mut SuperBlock) {
    (super_block.scale, super_block.min) = (f16_at(block, 0), f16_at(block, 2));
    let (bytes, nibbles) = (&block[4..12], &block[12..16]);
    for (half, numbers) in super_block.groups.iter_mut().enumerate() {
        for (g, byte) in bytes[4 * half..][..4].iter().enumerate() {
            numbers[g] = byte & 63;
            numbers[g + 4] = (byte >> 6) << 4 | (nibbles[g] >> (4 * half)) & 15;
        }
    }
}
