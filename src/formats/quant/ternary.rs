//! Formats whose weights are -1, 0 or 1 times a scale.

use super::{BlockFormat, Scheme, SuperBlock, f16_at, low_bits};

const TERNARY: Scheme = Scheme {
    zero: 1,
    ..Scheme::symmetric(2, 256)
};

pub struct Tq2_0;

impl BlockFormat for Tq2_0 {
    const SCHEME: Scheme = TERNARY;
    const BYTES: usize = 66;

    fn unpack(block: &[u8], super_block: &mut SuperBlock) {
        low_bits(&block[..64], 32, 2, &mut super_block.codes);
        super_block.scale = f16_at(block, 64);
    }
}

pub struct Tq1_0;

impl BlockFormat for Tq1_0 {
    const SCHEME: Scheme = TERNARY;
    const BYTES: usize = 54;

    fn unpack(block: &[u8], super_block: &mut SuperBlock) {
        digits(&block[..32], &mut super_block.codes[..160]);
        digits(&block[32..48], &mut super_block.codes[160..240]);
        digits(&block[48..52], &mut super_block.codes[240..]);
        super_block.scale = f16_at(block, 52);
    }
}

/// Unpacks several ternary codes from each byte. Each byte is a fraction of 256. Its base-3 digits
/// go to codes that lie `bytes.len()` apart.
fn digits(bytes: &[u8], codes: &mut [u8]) {
    for (place, codes) in (0..).zip(codes.chunks_exact_mut(bytes.len())) {
        for (code, byte) in codes.iter_mut().zip(bytes) {
            let rest = byte.wrapping_mul(3u8.pow(place));
            *code = ((u16::from(rest) * 3) >> 8) as u8;
        }
    }
}
