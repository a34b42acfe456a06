//! The i-quants IQ1, IQ2 and IQ3, whose blocks hold indices into a codebook.

use half::f16;

use super::codebook::{Codebook, Points, Signs, with_parity_bit};
use super::{BlockFormat, Scheme, SuperBlock, f16_at, low_bits};

/// IQ1's weights are -1, 0 or 1, plus or minus an eighth; its "sign" picks the minus.
const IQ1: [i8; 16] = [-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0];
const IQ2: [i8; 16] = signed([8, 25, 43, 0, 0, 0, 0, 0]);
const IQ3_XXS: [i8; 16] = signed([4, 12, 20, 28, 36, 44, 52, 62]);
const IQ3_S: [i8; 16] = signed([1, 3, 5, 7, 9, 11, 13, 15]);

const fn signed([a, b, c, d, e, f, g, h]: [i8; 8]) -> [i8; 16] {
    [a, b, c, d, e, f, g, h, -a, -b, -c, -d, -e, -f, -g, -h]
}

const fn scheme(points: Points, signs: Signs, group: usize) -> Scheme {
    let (levels, zero, scale_bits, divisor) = match points {
        Points::Iq1 => (&IQ1, 16, 3, 8),
        Points::Iq2Xxs | Points::Iq2Xs | Points::Iq2S => (&IQ2, 128, 4, 8),
        Points::Iq3Xxs => (&IQ3_XXS, 128, 4, 4),
        Points::Iq3S => (&IQ3_S, 16, 4, 1),
    };
    Scheme {
        group,
        codebook: Some(Codebook {
            points,
            signs,
            scale_bits,
            divisor,
        }),
        ..Scheme::symmetric(4, 256).with_table(levels, zero)
    }
}

pub struct Iq1S;

impl BlockFormat for Iq1S {
    const SCHEME: Scheme = scheme(Points::Iq1, Signs::Shared(1), 32);
    const BYTES: usize = 50;

    fn unpack(block: &[u8], super_block: &mut SuperBlock) {
        super_block.scale = f16_at(block, 0);
        for (b, rest) in shorts(&block[34..50]).enumerate() {
            super_block.groups[0][b] = (rest >> 12) as u8 & 7;
            for o in 0..4 {
                super_block.indices[4 * b + o] =
                    u16::from(block[2 + 4 * b + o]) | ((rest >> (3 * o)) & 7) << 8;
                super_block.signs[4 * b + o] = 0xff * (rest >> 15) as u8;
            }
        }
    }
}

pub struct Iq1M;

impl BlockFormat for Iq1M {
    const SCHEME: Scheme = scheme(Points::Iq1, Signs::Shared(4), 16);
    const BYTES: usize = 56;

    fn unpack(block: &[u8], super_block: &mut SuperBlock) {
        let mut nibbles = [0; 32];
        low_bits(&block[32..48], 1, 4, &mut nibbles);
        for (o, (&low, nibble)) in block.iter().zip(nibbles).enumerate() {
            super_block.indices[o] = u16::from_le_bytes([low, nibble & 7]);
            super_block.signs[o] = 0xff * (nibble >> 3);
        }
        // The f16 scale is spread over the top nibbles of the groups' scales.
        let mut scale = 0;
        for (i, four) in shorts(&block[48..56]).enumerate() {
            scale |= (four >> 12) << (4 * i);
            (0..4).for_each(|g| super_block.groups[0][4 * i + g] = (four >> (3 * g)) as u8 & 7);
        }
        super_block.scale = f16::from_bits(scale);
    }
}

pub struct Iq2Xxs;

impl BlockFormat for Iq2Xxs {
    const SCHEME: Scheme = scheme(Points::Iq2Xxs, Signs::Even, 32);
    const BYTES: usize = 66;

    fn unpack(block: &[u8], super_block: &mut SuperBlock) {
        super_block.scale = f16_at(block, 0);
        for (b, &[indices, rest]) in block[2..66].as_chunks().0.as_chunks().0.iter().enumerate() {
            super_block.indices[4 * b..][..4].copy_from_slice(&indices.map(u16::from));
            signs_and_scale(rest, b, super_block);
        }
    }
}

pub struct Iq2Xs;

impl BlockFormat for Iq2Xs {
    const SCHEME: Scheme = scheme(Points::Iq2Xs, Signs::Even, 16);
    const BYTES: usize = 74;

    fn unpack(block: &[u8], super_block: &mut SuperBlock) {
        super_block.scale = f16_at(block, 0);
        for (o, both) in shorts(&block[2..66]).enumerate() {
            (super_block.indices[o], super_block.signs[o]) =
                (both & 511, with_parity_bit((both >> 9) as u8));
        }
        low_bits(&block[66..74], 1, 4, &mut super_block.groups[0]);
    }
}

pub struct Iq2S;

impl BlockFormat for Iq2S {
    const SCHEME: Scheme = scheme(Points::Iq2S, Signs::Each, 16);
    const BYTES: usize = 82;

    fn unpack(block: &[u8], super_block: &mut SuperBlock) {
        super_block.scale = f16_at(block, 0);
        wide_indices(&block[2..34], &block[66..74], super_block);
        super_block.signs.copy_from_slice(&block[34..66]);
        low_bits(&block[74..82], 1, 4, &mut super_block.groups[0]);
    }
}

pub struct Iq3Xxs;

impl BlockFormat for Iq3Xxs {
    const SCHEME: Scheme = scheme(Points::Iq3Xxs, Signs::Even, 32);
    const BYTES: usize = 98;

    fn unpack(block: &[u8], super_block: &mut SuperBlock) {
        super_block.scale = f16_at(block, 0);
        super_block.indices = std::array::from_fn(|i| block[2 + i].into());
        for (b, &rest) in block[66..98].as_chunks().0.iter().enumerate() {
            signs_and_scale(rest, b, super_block);
        }
    }
}

pub struct Iq3S;

impl BlockFormat for Iq3S {
    const SCHEME: Scheme = scheme(Points::Iq3S, Signs::Each, 32);
    const BYTES: usize = 110;

    fn unpack(block: &[u8], super_block: &mut SuperBlock) {
        super_block.scale = f16_at(block, 0);
        wide_indices(&block[2..66], &block[66..74], super_block);
        super_block.signs.copy_from_slice(&block[74..106]);
        low_bits(&block[106..110], 1, 4, &mut super_block.groups[0]);
    }
}

fn shorts(bytes: &[u8]) -> impl Iterator<Item = u16> {
    bytes
        .as_chunks()
        .0
        .iter()
        .map(|&pair| u16::from_le_bytes(pair))
}

/// Unpacks a word that holds seven sign bits for each octet of a block, and then the block's scale.
#[inline(always)]
fn signs_and_scale(word: [u8; 4], block: usize, super_block: &mut SuperBlock) {
    let word = u32::from_le_bytes(word);
    (0..4).for_each(|o| {
        super_block.signs[4 * block + o] = with_parity_bit((word >> (7 * o)) as u8 & 127)
    });
    super_block.groups[0][block] = (word >> 28) as u8;
}

/// Unpacks indices that have their low byte in `low`, and an equal share of the bits of `high`
/// above it.
#[inline(always)]
fn wide_indices(low: &[u8], high: &[u8], super_block: &mut SuperBlock) {
    let mut tops = [0; 64];
    low_bits(high, 1, 8 * high.len() / low.len(), &mut tops);
    for ((index, &low), top) in super_block.indices.iter_mut().zip(low).zip(tops) {
        *index = u16::from_le_bytes([low, top]);
    }
}
