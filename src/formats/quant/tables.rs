//! Formats whose 4-bit codes pick from a table of 16 values.

use super::{
    BlockFormat, GroupScale, Scheme, SuperBlock, SuperBlockScale, f16_at, high_bits, low_bits,
};

/// The non-linear levels of IQ4_NL and IQ4_XS.
const IQ4: [i8; 16] = [
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
];

/// The OCP E2M1 floats, doubled to make them integers.
const FP4: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

const fn fp4(super_block_len: usize) -> Scheme {
    Scheme {
        super_block_scale: SuperBlockScale::None,
        ..Scheme::symmetric(4, super_block_len).with_table(&FP4, 16)
    }
}

pub struct Iq4Nl;

impl BlockFormat for Iq4Nl {
    const SCHEME: Scheme = Scheme::symmetric(4, 32).with_table(&IQ4, 128);
    const BYTES: usize = 18;

    fn unpack(block: &[u8], super_block: &mut SuperBlock) {
        super::simple::Q4_0::unpack(block, super_block);
    }
}

pub struct Iq4Xs;

impl BlockFormat for Iq4Xs {
    const SCHEME: Scheme = Scheme::symmetric(4, 256)
        .with_table(&IQ4, 128)
        .grouped(32, GroupScale::Int);
    const BYTES: usize = 136;

    fn unpack(block: &[u8], super_block: &mut SuperBlock) {
        super_block.scale = f16_at(block, 0);
        let scales = &mut super_block.groups[0][..8];
        low_bits(&block[4..8], 1, 4, scales);
        high_bits(&block[2..4], 1, 2, 4, scales);
        scales.iter_mut().for_each(|s| *s = s.wrapping_sub(32));
        low_bits(&block[8..136], 16, 4, &mut super_block.codes);
    }
}

pub struct Mxfp4;

impl BlockFormat for Mxfp4 {
    const SCHEME: Scheme = fp4(32).grouped(32, GroupScale::E8M0);
    const BYTES: usize = 17;

    fn unpack(block: &[u8], super_block: &mut SuperBlock) {
        super_block.groups[0][0] = block[0];
        low_bits(&block[1..17], 16, 4, &mut super_block.codes);
    }
}

/// MXFP4 with neighbouring weights in each byte, as in a checkpoint.
pub struct AdjacentMxfp4;

impl BlockFormat for AdjacentMxfp4 {
    const SCHEME: Scheme = Mxfp4::SCHEME;
    const BYTES: usize = Mxfp4::BYTES;

    fn unpack(block: &[u8], super_block: &mut SuperBlock) {
        super_block.groups[0][0] = block[0];
        low_bits(&block[1..17], 1, 4, &mut super_block.codes);
    }
}

pub struct Nvfp4;

impl BlockFormat for Nvfp4 {
    const SCHEME: Scheme = fp4(64).grouped(16, GroupScale::E4M3);
    const BYTES: usize = 36;

    fn unpack(block: &[u8], super_block: &mut SuperBlock) {
        const NAN: u8 = 0x7f;
        for (scale, &byte) in super_block.groups[0].iter_mut().zip(&block[..4]) {
            *scale = if byte == NAN { 0 } else { byte & 0x7f };
        }
        low_bits(&block[4..36], 8, 4, &mut super_block.codes);
    }
}
