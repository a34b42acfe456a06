//! Formats with one scale a block.

use super::{BlockFormat, Scheme, SuperBlock, f16_at, high_bits, low_bits};

pub struct Q8_0;

impl BlockFormat for Q8_0 {
    const SCHEME: Scheme = Scheme::symmetric(8, 32);
    const BYTES: usize = 34;

    fn unpack(block: &[u8], super_block: &mut SuperBlock) {
        super_block.scale = f16_at(block, 0);
        for (code, signed) in super_block.codes.iter_mut().zip(&block[2..34]) {
            *code = signed ^ 0x80;
        }
    }
}

pub struct Q5_0;

impl BlockFormat for Q5_0 {
    const SCHEME: Scheme = Scheme::symmetric(5, 32);
    const BYTES: usize = 22;

    fn unpack(block: &[u8], super_block: &mut SuperBlock) {
        super_block.scale = f16_at(block, 0);
        low_bits(&block[6..22], 16, 4, &mut super_block.codes);
        high_bits(&block[2..6], 1, 1, 4, &mut super_block.codes);
    }
}

pub struct Q5_1;

impl BlockFormat for Q5_1 {
    const SCHEME: Scheme = Scheme::with_min(5, 32);
    const BYTES: usize = 24;

    fn unpack(block: &[u8], super_block: &mut SuperBlock) {
        (super_block.scale, super_block.min) = (f16_at(block, 0), -f16_at(block, 2));
        low_bits(&block[8..24], 16, 4, &mut super_block.codes);
        high_bits(&block[4..8], 1, 1, 4, &mut super_block.codes);
    }
}

pub struct Q4_0;

impl BlockFormat for Q4_0 {
    const SCHEME: Scheme = Scheme::symmetric(4, 32);
    const BYTES: usize = 18;

    fn unpack(block: &[u8], super_block: &mut SuperBlock) {
        super_block.scale = f16_at(block, 0);
        low_bits(&block[2..18], 16, 4, &mut super_block.codes);
    }
}

pub struct Q4_1;

impl BlockFormat for Q4_1 {
    const SCHEME: Scheme = Scheme::with_min(4, 32);
    const BYTES: usize = 20;

    fn unpack(block: &[u8], super_block: &mut SuperBlock) {
        (super_block.scale, super_block.min) = (f16_at(block, 0), -f16_at(block, 2));
        low_bits(&block[4..20], 16, 4, &mut super_block.codes);
    }
}

pub struct Q2_0;

impl BlockFormat for Q2_0 {
    const SCHEME: Scheme = Scheme {
        zero: 1,
        ..Scheme::symmetric(2, 64)
    };
    const BYTES: usize = 18;

    fn unpack(block: &[u8], super_block: &mut SuperBlock) {
        super_block.scale = f16_at(block, 0);
        low_bits(&block[2..18], 1, 2, &mut super_block.codes);
    }
}

pub struct Q1_0;

impl BlockFormat for Q1_0 {
    const SCHEME: Scheme = Scheme::symmetric(1, 128).with_table(&[-1, 1], 1);
    const BYTES: usize = 18;

    fn unpack(block: &[u8], super_block: &mut SuperBlock) {
        super_block.scale = f16_at(block, 0);
        low_bits(&block[2..18], 1, 1, &mut super_block.codes);
    }
}
