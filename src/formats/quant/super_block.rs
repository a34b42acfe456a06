//! The unpacked form of a block, which every format decodes from and every encoder fills.

use half::f16;

/// The number of weights that a kernel takes from a row at a time.
pub const BLOCK: usize = 32;

/// One block of a file, unpacked to one code in each byte, in the order of the weights.
#[derive(Clone, Debug, PartialEq)]
pub struct SuperBlock {
    pub scale: f16,
    pub min: f16,
    /// The first and the second byte of each group.
    pub groups: [[u8; 16]; 2],
    pub codes: [u8; 256],
    /// A scheme with a codebook fills these two in place of `codes`: the index of each point, and a
    /// sign bit for each weight.
    pub indices: [u16; 64],
    pub signs: [u8; 32],
}

impl SuperBlock {
    pub const EMPTY: Self = Self {
        scale: f16::ONE,
        min: f16::ZERO,
        groups: [[0; 16]; 2],
        codes: [0; 256],
        indices: [0; 64],
        signs: [0; 32],
    };
}
