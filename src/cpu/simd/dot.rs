//! The operands of the int8 dot product.

use std::ops::Range;

use kiln_formats::quant::{BLOCK, Scheme};

/// The vectors of rows in a strip of weights. Each activation that is loaded serves them all.
pub const R: usize = 2;

/// A block of activations as signed bytes, from -127 to 127. It fills a cache line.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Quantized {
    pub quads: [i32; BLOCK / 4],
    pub scale: f32,
    /// Minus the sum of the bytes, for each [`Part`]: it cancels the zero point of the weights.
    /// With [`super::Simd::PAIRS`] it is two i16, for the first and the last two bytes of the quads.
    pub offsets: [i32; 3],
    /// Minus the sum again, for weights with a min.
    pub negated_sums: [f32; 4],
}

/// The same block for [`super::Simd::dot_widened`].
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Widened {
    /// The even bytes of each quad as two i16, and the odd ones.
    pub evens: [i32; BLOCK / 4],
    pub odds: [i32; BLOCK / 4],
    /// Minus the sum of the products of each even byte with the next.
    pub offset: i32,
    pub scale: f32,
}

impl From<&Quantized> for Widened {
    #[inline(always)]
    fn from(block: &Quantized) -> Self {
        let pairs: [i16; BLOCK / 2] = bytemuck::cast(block.quads);
        let (mut evens, mut odds, mut offset) = (pairs, pairs, 0);
        for (even, odd) in evens.iter_mut().zip(&mut odds) {
            (*even, *odd) = (*even << 8 >> 8, *odd >> 8);
            offset -= i32::from(*even * *odd);
        }
        Self {
            evens: bytemuck::cast(evens),
            odds: bytemuck::cast(odds),
            offset,
            scale: block.scale,
        }
    }
}

/// The columns of a block that share a scale.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Whole,
    FirstHalf,
    SecondHalf,
}

impl Part {
    #[inline(always)]
    pub fn quads(self) -> Range<usize> {
        match self {
            Self::Whole => 0..8,
            Self::FirstHalf => 0..4,
            Self::SecondHalf => 4..8,
        }
    }
}

/// The bytes that a scheme's codes unpack to. The smaller they are, the cheaper a dot product is.
#[derive(Clone, Copy)]
pub struct Levels {
    pub table: Option<[u8; 16]>,
    /// A power of two, or 0. It is 128 if `highest` is over 127.
    pub zero: u8,
    pub highest: u8,
    /// The furthest that a level is from `zero`.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    pub reach: u8,
}

impl Levels {
    pub const fn of(scheme: &Scheme) -> Self {
        let Some(mut table) = scheme.table else {
            let (zero, highest) = (scheme.zero, u8::MAX >> (8 - scheme.bits));
            return Self {
                table: None,
                zero,
                highest,
                reach: larger(zero, highest - zero),
            };
        };
        let (mut reach, mut code) = (0, 0);
        while code < table.len() {
            (reach, code) = (larger(reach, table[code].abs_diff(scheme.zero)), code + 1);
        }
        let (zero, mut highest) = (reach.next_power_of_two(), 0);
        while code > 0 {
            code -= 1;
            table[code] = table[code].wrapping_sub(scheme.zero).wrapping_add(zero);
            highest = larger(highest, table[code]);
        }
        Self {
            table: Some(table),
            zero,
            highest,
            reach,
        }
    }

    /// Whether they need all eight bits.
    pub const fn is_wide(&self) -> bool {
        self.highest > 127
    }
}

const fn larger(a: u8, b: u8) -> u8 {
    if a > b { a } else { b }
}
