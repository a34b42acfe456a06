//! Half-precision weights and their inputs as 16-bit integers, which x86 multiplies twice as fast as f32.
//!
//! Each run of [`RUN`] numbers has a scale of its own, which gives it a Euclidean length of about
//! 2^15.5. By Cauchy-Schwarz, the dot product of two such runs then fits an `i32`, so it is summed
//! without any conversion on the way. Rounding changes a run by about 7e-5 of its length, where
//! rounding it to f16 would change it by 2e-4.

use bytemuck::{Pod, Zeroable};
use kiln_formats::quant::{Format, Row};

use crate::simd::MAX_LANES;

pub const RUN: usize = 128;
pub const PAIRS: usize = RUN / 2;
/// The square root of `i32::MAX`, less what rounding can add.
pub const LENGTH: f32 = 46_300.0;
/// Adding this leaves a small number rounded, in the low bits of the sum.
pub const ROUNDER: f32 = (3 << 22) as f32;

/// Word `i` has number `i` in its low half, and number `i + PAIRS` in its high half.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Int16Run {
    pub pairs: [i32; PAIRS],
    pub scale: f32,
}

impl Int16Run {
    /// Rounds up to [`RUN`] numbers. The scale is not finite if one of them is not.
    #[inline(always)]
    pub fn new(numbers: &[f32]) -> Self {
        let mut x = [0.0; RUN];
        x[..numbers.len()].copy_from_slice(numbers);
        let scale = scale_of(&x);
        let (factor, mut pairs) = (scale.recip(), [0; PAIRS]);
        for (i, pair) in pairs.iter_mut().enumerate() {
            let [low, high] = [x[i] * factor + ROUNDER, x[i + PAIRS] * factor + ROUNDER];
            *pair = (low.to_bits() & 0xffff | high.to_bits() << 16) as i32;
        }
        Self { pairs, scale }
    }
}

/// The scale under which numbers have the [`LENGTH`], or else fill an `i16`.
#[inline(always)]
pub fn scale_of(numbers: &[f32]) -> f32 {
    let (whole, rest) = numbers.as_chunks::<MAX_LANES>();
    let (mut squares, mut largest) = ([0.0f32; MAX_LANES], [0.0f32; MAX_LANES]);
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    for lanes in whole {
        for lane in 0..MAX_LANES {
            squares[lane] += lanes[lane] * lanes[lane];
            largest[lane] = larger(largest[lane], lanes[lane].abs());
        }
    }
    let squares = squares.into_iter().chain(rest.iter().map(|x| x * x));
    let largest = largest
        .iter()
        .chain(rest)
        .map(|x| x.abs())
        .fold(0.0, larger);
    // The last term stands in for squares that are too small for f32.
    let by_length = squares.sum::<f32>().sqrt() / LENGTH + 1e-22;
    larger(by_length, largest / f32::from(i16::MAX - 1))
}

/// A strip has, for each run, each word of [`Int16Run`] for all its `lanes` rows.
pub fn strip_bytes(cols: usize, lanes: usize) -> usize {
    cols.div_ceil(RUN) * size_of::<Int16Run>() * lanes
}

/// Writes the first `lanes` of `rows` as a strip.
pub fn pack_strip<'a>(
    format: &Format,
    rows: impl Iterator<Item = Row<'a>>,
    [cols, lanes]: [usize; 2],
    zeroed: &mut [u8],
) {
    let (words, mut numbers) = (zeroed.as_chunks_mut::<4>().0, vec![0.0; cols]);
    for (lane, row) in rows.take(lanes).enumerate() {
        row.decode(format, &mut numbers);
        for (run, words) in numbers
            .chunks(RUN)
            .zip(words.chunks_exact_mut((PAIRS + 1) * lanes))
        {
            let own: [[u8; 4]; PAIRS + 1] = bytemuck::cast(Int16Run::new(run));
            (words.chunks_exact_mut(lanes).zip(own)).for_each(|(all, word)| all[lane] = word);
        }
    }
}
