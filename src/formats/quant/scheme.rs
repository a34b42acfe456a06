//! The form that every quantised format shares: small codes under one or two levels of scales.

use super::{BLOCK, Codebook, SuperBlock};

/// `weight = scale * group_scale * (level - zero) - min * group_min`, where the level is the code
/// or its entry in `table`. A factor that the scheme lacks is 1, and a missing `min` is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scheme {
    /// The width of a code: 1 to 6, or 8.
    pub bits: usize,
    pub table: Option<[u8; 16]>,
    /// The zero point: a power of two, or 0 where there is a `min`.
    pub zero: u8,
    /// The length of a super-block, whose weights share `scale` and `min`: a multiple of [`BLOCK`],
    /// up to 256.
    pub super_block_len: usize,
    pub super_block_scale: SuperBlockScale,
    /// The number of weights that share `group_scale` and `group_min`: a block or half of one.
    pub group: usize,
    pub group_scale: GroupScale,
    /// Where the codes and the groups' scales come from, if they are not stored as they are.
    pub codebook: Option<Codebook>,
}

/// A scheme that is known at compile time.
pub trait ConstScheme: 'static {
    const SCHEME: Scheme;
}

/// Something that is compiled once for each scheme: see [`Scheme::specialize`].
pub trait Specialize {
    type Output;
    fn to<K: ConstScheme>(self) -> Self::Output;
}

/// Which f16 factors a super-block has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SuperBlockScale {
    None,
    Scale,
    ScaleAndMin,
}

/// How a group's scale and min are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum GroupScale {
    None,
    /// A signed byte.
    Int,
    /// A signed byte for the scale, and another for the min.
    IntAndMin,
    /// One byte: the scale in the low four bits, the min in the high four.
    Nibbles,
    /// `2^(byte - 128)`: an OCP E8M0 exponent, halved since the table's levels are doubled.
    E8M0,
    /// An unsigned OCP E4M3 float, halved since the table's levels are doubled. Its NaN is unpacked
    /// as 0.
    E4M3,
}

impl GroupScale {
    pub const fn bytes(self) -> usize {
        match self {
            Self::None => 0,
            Self::IntAndMin => 2,
            Self::Int | Self::Nibbles | Self::E8M0 | Self::E4M3 => 1,
        }
    }

    /// Decodes a group's two bytes into `(group_scale, group_min)`.
    fn decode(self, first: u8, second: u8) -> (f32, f32) {
        let power = |exponent: i32| 2f64.powi(exponent) as f32;
        match self {
            Self::None => (1.0, 1.0),
            Self::Int | Self::IntAndMin => (f32::from(first as i8), f32::from(second as i8)),
            Self::Nibbles => (f32::from(first & 15), f32::from(first >> 4)),
            Self::E8M0 => (power(i32::from(first) - 128), 0.0),
            Self::E4M3 => match (i32::from(first >> 3), f32::from(first & 7)) {
                (0, mantissa) => (mantissa * power(-10), 0.0),
                (exponent, mantissa) => ((8.0 + mantissa) * power(exponent - 11), 0.0),
            },
        }
    }
}

impl Scheme {
    /// A scheme whose codes are centred on zero, under one f16 scale.
    pub(super) const fn symmetric(bits: usize, super_block_len: usize) -> Self {
        Self {
            bits,
            table: None,
            zero: 1 << (bits - 1),
            super_block_len,
            super_block_scale: SuperBlockScale::Scale,
            group: BLOCK,
            group_scale: GroupScale::None,
            codebook: None,
        }
    }

    /// A scheme whose codes count up from a minimum.
    pub const fn with_min(bits: usize, super_block_len: usize) -> Self {
        Self {
            zero: 0,
            super_block_scale: SuperBlockScale::ScaleAndMin,
            ..Self::symmetric(bits, super_block_len)
        }
    }

    pub(super) const fn grouped(self, group: usize, group_scale: GroupScale) -> Self {
        Self {
            group,
            group_scale,
            ..self
        }
    }

    /// Maps the codes through a table of `values`. Adding `zero` must make each value 0 or more.
    pub(super) const fn with_table(self, values: &[i8], zero: u8) -> Self {
        let mut table = [zero; 16];
        let mut code = 0;
        while code < values.len() {
            table[code] = zero.strict_add_signed(values[code]);
            code += 1;
        }
        Self {
            table: Some(table),
            zero,
            ..self
        }
    }

    pub const fn has_min(&self) -> bool {
        matches!(self.super_block_scale, SuperBlockScale::ScaleAndMin)
    }

    #[inline(always)]
    pub(super) fn decode(&self, super_block: &SuperBlock, out: &mut [f32]) {
        let groups = out.chunks_exact_mut(self.group);
        for (g, (out, codes)) in groups.zip(super_block.codes.chunks(self.group)).enumerate() {
            let (first, second) = (super_block.groups[0][g], super_block.groups[1][g]);
            let (scale, min) = match &self.codebook {
                Some(codebook) => (codebook.scale(first), 0.0),
                None => self.group_scale.decode(first, second),
            };
            let (scale, min) = (
                super_block.scale.to_f32() * scale,
                super_block.min.to_f32() * min,
            );
            for (weight, (out, &code)) in (g * self.group..).zip(out.iter_mut().zip(codes)) {
                let code = self
                    .codebook
                    .map_or(code, |book| book.code(super_block, weight));
                let level = self.table.map_or(code, |table| table[usize::from(code)]);
                let scaled = scale * f32::from(i16::from(level) - i16::from(self.zero));
                *out = if self.has_min() { scaled - min } else { scaled };
            }
        }
    }
}
