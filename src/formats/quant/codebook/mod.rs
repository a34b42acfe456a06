//! Formats that store, for four or eight weights at a time, the index of a point in a codebook,
//! which ggml calls a grid.
//!
//! To a kernel such a block is another way to get a plane of 4 bits (see [`super::Layout`]): a
//! codebook's entry is a word of that plane, or half of one, with a magnitude in the low three bits
//! of each code. The fourth bit is the sign. The scheme's table then gives the levels.
//!
//! ```text
//! block  = a [u8] for each byte of extras, [u32] signs if weights have their own, [u32] indices
//! extras = each index's high bits, any shared signs, each group's scale; lowest first
//! ```
//!
//! A block is four *octets* of eight weights. Byte `o` of an index word belongs to octet `o`; with
//! points of four, a second word has the octets' second halves. The sign word holds each sign `o`
//! bits below its place in octet `o`'s word of the plane.

mod points;

use super::{BLOCK, SuperBlock};

/// The sign bit of every code in a word of the plane.
pub const SIGN_BITS: u32 = 0x8888_8888;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Codebook {
    pub points: Points,
    pub signs: Signs,
    /// A group's scale is `(2 n + 1) / divisor`, for an `n` of this many bits.
    pub scale_bits: usize,
    pub divisor: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Points {
    Iq1,
    Iq2Xxs,
    Iq2Xs,
    Iq2S,
    Iq3Xxs,
    Iq3S,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Signs {
    Each,
    /// An octet has an even number of minus signs, so its last is left out. Those four bits of the
    /// sign word are the first four of the extras.
    Even,
    /// All the weights of an octet share one sign bit. The block has this many, which is 1 or 4.
    Shared(usize),
}

impl Points {
    /// Returns the codebook's entries, whose number is a power of two.
    #[inline(always)]
    pub const fn entries(self) -> &'static [u32] {
        match self {
            Self::Iq1 => &const { entries(&points::IQ1, 8) },
            Self::Iq2Xxs => &const { entries(&points::IQ2_XXS, 8) },
            Self::Iq2Xs => &const { entries(&points::IQ2_XS, 8) },
            Self::Iq2S => &const { entries(&points::IQ2_S, 8) },
            Self::Iq3Xxs => &const { entries(&points::IQ3_XXS, 4) },
            Self::Iq3S => &const { entries(&points::IQ3_S, 4) },
        }
    }
}

/// A codebook's entries at half their size. The fields of an entry's high half lie between those of
/// its low half, so it is `x & mask | (x >> shift & mask) << 16`.
pub struct FoldedEntries {
    pub entries: &'static [u16],
    pub mask: u16,
    pub shift: u32,
}

impl Points {
    #[inline(always)]
    pub const fn folded(self) -> FoldedEntries {
        let (entries, mask, shift): (&[u16], _, _) = match self {
            Self::Iq1 => (&const { folded(&points::IQ1, 8) }, 0x3333, 2),
            Self::Iq2Xxs => (&const { folded(&points::IQ2_XXS, 8) }, 0x3333, 2),
            Self::Iq2Xs => (&const { folded(&points::IQ2_XS, 8) }, 0x3333, 2),
            Self::Iq2S => (&const { folded(&points::IQ2_S, 8) }, 0x3333, 2),
            Self::Iq3Xxs => (&const { folded(&points::IQ3_XXS, 4) }, 0x0f0f, 4),
            Self::Iq3S => (&const { folded(&points::IQ3_S, 4) }, 0x0f0f, 4),
        };
        FoldedEntries {
            entries,
            mask,
            shift,
        }
    }
}

const fn folded<const N: usize>(points: &[u16; N], len: usize) -> [u16; N] {
    let (wide, mut folded, mut at) = (entries(points, len), [0; N], 0);
    while at < N {
        folded[at] = (wide[at] | wide[at] >> 16 << (16 / len)) as u16;
        at += 1;
    }
    folded
}

/// The first bit of weight `weight` of an octet, in its word of the plane.
const fn place(weight: usize) -> usize {
    8 * (weight % 4) + 4 * (weight / 4)
}

const fn entries<const N: usize>(points: &[u16; N], len: usize) -> [u32; N] {
    let (mut entries, bits, mut at) = ([0; N], 16 / len, 0);
    while at < N * len {
        let field = (points[at / len] >> (at % len * bits)) & ((1 << bits) - 1);
        entries[at / len] |= (field as u32) << place(at % len);
        at += 1;
    }
    entries
}

impl Codebook {
    /// The number of points in an octet, and so of index words in a block.
    #[inline(always)]
    pub const fn index_words(&self) -> usize {
        if matches!(self.points, Points::Iq3Xxs | Points::Iq3S) {
            2
        } else {
            1
        }
    }

    #[inline(always)]
    pub const fn sign_words(&self) -> usize {
        !matches!(self.signs, Signs::Shared(_)) as usize
    }

    /// The bits of an index beyond its byte.
    #[inline(always)]
    pub const fn high_bits(&self) -> usize {
        self.points.entries().len().ilog2() as usize - 8
    }

    /// Where shared signs start in the extras.
    #[inline(always)]
    pub const fn signs_at(&self) -> usize {
        4 * self.index_words() * self.high_bits()
    }

    /// Where the scales start in the extras.
    #[inline(always)]
    pub const fn scales_at(&self) -> usize {
        self.signs_at()
            + if let Signs::Shared(bits) = self.signs {
                bits
            } else {
                0
            }
    }

    /// How many bits of the extras are in the sign word.
    #[inline(always)]
    pub const fn spare_bits(&self) -> usize {
        if matches!(self.signs, Signs::Even) {
            4
        } else {
            0
        }
    }

    pub const fn extra_bytes(&self, group: usize) -> usize {
        (self.scales_at() + BLOCK / group * self.scale_bits - self.spare_bits()).div_ceil(8)
    }

    pub(super) fn scale(&self, n: u8) -> f32 {
        f32::from(2 * n + 1) / f32::from(self.divisor)
    }

    pub(super) fn code(&self, super_block: &SuperBlock, weight: usize) -> u8 {
        let len = 8 / self.index_words();
        let entry = self.points.entries()[usize::from(super_block.indices[weight / len])];
        let sign = (super_block.signs[weight / 8] >> (weight % 8)) & 1;
        (entry >> place(weight % len)) as u8 & 7 | sign << 3
    }

    /// Packs one block of a super-block into its extras, its sign word and its index words.
    #[inline(always)]
    pub(super) fn pack(
        &self,
        super_block: &SuperBlock,
        block: usize,
        group: usize,
    ) -> (u32, u32, [u32; 2]) {
        let (mut extras, mut signs, mut indices) = (0, 0, [0; 2]);
        for octet in 0..4 {
            for (word, bytes) in indices[..self.index_words()].iter_mut().enumerate() {
                let index =
                    u32::from(super_block.indices[(4 * block + octet) * self.index_words() + word]);
                *bytes |= (index & 0xff) << (8 * octet);
                extras |= (index >> 8) << ((4 * word + octet) * self.high_bits());
            }
            for weight in 0..8 {
                let sign = u32::from(super_block.signs[4 * block + octet] >> weight) & 1;
                signs |= sign << (place(weight) + 3 - octet);
            }
        }
        let groups = BLOCK / group;
        for (g, &n) in super_block.groups[0][block * groups..][..groups]
            .iter()
            .enumerate()
        {
            extras |= u32::from(n) << (self.scales_at() + g * self.scale_bits);
        }
        match self.signs {
            Signs::Each => (extras, signs, indices),
            Signs::Even => (extras >> 4, signs & 0x0fff_ffff | extras << 28, indices),
            Signs::Shared(bits) => (
                extras | (signs & ((1 << bits) - 1)) << self.signs_at(),
                0,
                indices,
            ),
        }
    }

    /// Undoes [`Self::pack`].
    pub(super) fn unpack(
        &self,
        (mut extras, signs, indices): (u32, u32, [u32; 2]),
        super_block: &mut SuperBlock,
        block: usize,
        group: usize,
    ) {
        if self.signs == Signs::Even {
            extras = extras << 4 | signs >> 28;
        }
        let field = |at: usize, width: usize| (extras >> at) as u8 & ((1 << width) - 1);
        for octet in 0..4 {
            for (word, bytes) in indices[..self.index_words()].iter().enumerate() {
                let high = field((4 * word + octet) * self.high_bits(), self.high_bits());
                super_block.indices[(4 * block + octet) * self.index_words() + word] =
                    u16::from_le_bytes([bytes.to_le_bytes()[octet], high]);
            }
            let sign = |weight: usize| ((signs >> (place(weight) + 3 - octet)) as u8 & 1) << weight;
            let own: u8 = (0..8).map(sign).sum();
            super_block.signs[4 * block + octet] = match self.signs {
                Signs::Each => own,
                Signs::Even => with_parity_bit(own & 127),
                Signs::Shared(bits) => 0xff * field(self.signs_at() + (3 - octet) % bits, 1),
            };
        }
        let groups = BLOCK / group;
        for g in 0..groups {
            let at = self.scales_at() + g * self.scale_bits;
            super_block.groups[0][block * groups + g] = field(at, self.scale_bits);
        }
    }
}

/// Derives the eighth sign bit from the other seven, so that the number of minus signs is even.
pub(super) fn with_parity_bit(signs: u8) -> u8 {
    signs | (signs.count_ones() as u8 & 1) << 7
}
