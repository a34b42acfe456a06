//! The search for scales and codes, which serves every scheme.
//!
//! A group's weights are rounded to a [`QuantGrid`]. With the codes fixed, the best grid is a
//! weighted least-squares line; with the grid fixed, the best codes are the nearest. Alternating
//! between the two finds only a local optimum, so the search starts from several grids that stretch
//! the group's range more or less. The winner's scales are then rounded to what the format can
//! store.
//!
//! Each lane works on a group of its own, so no sum crosses lanes and nothing branches on data.

use std::marker::PhantomData;

use half::f16;

use super::lanes::{F32x16, LANES, ROUNDER, transpose, unvectorized_range};
use super::pack::Pack;
use crate::quant::{BLOCK, GroupScale, SuperBlock};

/// The floor on a weight's importance, relative to the most important weight of its group.
/// Otherwise a column that the calibration text never activated could be given any value at all.
const MIN_IMPORTANCE: f32 = 1e-6;

/// Encodes whole blocks. `importance` has a number for each weight.
#[inline(always)]
pub fn encode<F: Pack>(weights: &[f32], importance: Option<&[f32]>, out: &mut [u8]) {
    let (group, batch) = (F::SCHEME.group, LANES * F::SCHEME.group);
    let (mut groups, mut super_blocks) = (GroupBatch::<F>::EMPTY, [SuperBlock::EMPTY; LANES]);
    // The numbers of starting grids are tuned on SmolLM2. Without an importance matrix, formats
    // such as Q4_0 get few, to be as quick as llama.cpp's plain rounding.
    let starts = match F::SCHEME.table {
        Some(_) => 24,
        None if GroupBatch::<F>::HAS_GROUP_SCALES || importance.is_some() => 12,
        None => 4,
    };
    let mut scratch = [[0.0; LANES * BLOCK]; 2];
    let blocks = out.chunks_mut(batch / F::SCHEME.super_block_len * F::BYTES);
    for (index, (weights, blocks)) in weights.chunks(batch).zip(blocks).enumerate() {
        transpose_into_lanes(weights, &mut groups.x[..group], &mut scratch);
        let own = &mut groups.importance[..group];
        match importance {
            Some(all) => {
                transpose_into_lanes(&all[index * batch..][..weights.len()], own, &mut scratch)
            }
            None => own.fill(1.0.into()),
        }
        groups.prepare();
        let grid = groups.store(groups.search(starts), &mut super_blocks);
        groups.write_codes(grid, &mut super_blocks);
        for (super_block, block) in super_blocks.iter().zip(blocks.chunks_exact_mut(F::BYTES)) {
            F::pack(super_block, block);
        }
    }
}

/// Gives each group a lane. Any lanes left over get stale numbers, and their results go nowhere.
#[inline(always)]
fn transpose_into_lanes(
    groups: &[f32],
    out: &mut [F32x16],
    [matrix, spare]: &mut [[f32; LANES * BLOCK]; 2],
) {
    matrix[..groups.len()].copy_from_slice(groups);
    let transposed = transpose(&mut matrix[..LANES * out.len()], LANES, spare);
    bytemuck::cast_slice_mut(out).copy_from_slice(transposed);
}

/// The values that a group's weights can be rounded to: `weight = scale * level - min`.
#[derive(Clone, Copy)]
struct QuantGrid {
    scale: F32x16,
    min: F32x16,
}

/// The best grid so far, in each lane.
struct BestFit {
    grid: QuantGrid,
    cost: F32x16,
}

impl BestFit {
    #[inline(always)]
    fn new(grid: QuantGrid) -> Self {
        let cost = f32::INFINITY.into();
        Self { grid, cost }
    }

    #[inline(always)]
    fn keep_if_better(&mut self, (grid, cost): (QuantGrid, F32x16)) {
        self.grid.scale = self.cost.select_if_above(cost, grid.scale, self.grid.scale);
        self.grid.min = self.cost.select_if_above(cost, grid.min, self.grid.min);
        self.cost = cost.min(self.cost);
    }
}

/// A batch of [`LANES`] groups. Element `i` of each array holds the `i`th weight of every group.
struct GroupBatch<F> {
    x: [F32x16; BLOCK],
    /// What a squared error in each weight costs. The costs of a group add up to 1.
    importance: [F32x16; BLOCK],
    /// This holds `importance * (x - mean)`.
    moment: [F32x16; BLOCK],
    /// The mean of `x`, weighted by importance. It is 0 in a scheme without a min.
    mean: F32x16,
    least: F32x16,
    most: F32x16,
    format: PhantomData<F>,
}

impl<F: Pack> GroupBatch<F> {
    const LEN: usize = F::SCHEME.group;
    const PER_SUPER_BLOCK: usize = F::SCHEME.super_block_len / Self::LEN;
    const HAS_MIN: bool = F::SCHEME.has_min();
    const HAS_GROUP_SCALES: bool = !matches!(F::SCHEME.group_scale, GroupScale::None);
    const MAX_CODE: usize = (1 << F::SCHEME.bits) - 1;
    const EMPTY: Self = Self {
        x: [F32x16::ZERO; BLOCK],
        importance: [F32x16::ZERO; BLOCK],
        moment: [F32x16::ZERO; BLOCK],
        mean: F32x16::ZERO,
        least: F32x16::ZERO,
        most: F32x16::ZERO,
        format: PhantomData,
    };

    /// Returns the level of a code. Levels rise with their codes.
    #[inline(always)]
    fn level(code: usize) -> f32 {
        let level = F::SCHEME.table.map_or(code as u8, |table| table[code]);
        f32::from(level) - f32::from(F::SCHEME.zero)
    }

    /// The level nearest to `x`, and its code.
    #[inline(always)]
    fn nearest(x: F32x16) -> (F32x16, F32x16) {
        if F::SCHEME.table.is_none() {
            let level = x.round_clamped(Self::level(0), Self::level(Self::MAX_CODE));
            return (level, level - Self::level(0));
        }
        let (mut level, mut code) = (Self::level(0).into(), F32x16::ZERO);
        for next in 1..Self::MAX_CODE + 1 {
            let halfway = (Self::level(next - 1) + Self::level(next)) / 2.0;
            level = x.select_if_above(halfway, Self::level(next).into(), level);
            code = x.select_if_above(halfway, (next as f32).into(), code);
        }
        (level, code)
    }

    /// Converts `x` to units of the grid's scale. `inverse` is `1 / grid.scale`.
    #[inline(always)]
    fn to_grid_units(x: F32x16, grid: QuantGrid, inverse: F32x16) -> F32x16 {
        if Self::HAS_MIN {
            (x + grid.min) * inverse
        } else {
            x * inverse
        }
    }

    /// Derives the other fields from `x` and the columns' `importance`.
    #[inline(always)]
    fn prepare(&mut self) {
        let (mut least, mut most) = (self.x[0], self.x[0]);
        let (mut squares, mut greatest) = (F32x16::ZERO, F32x16::ZERO);
        for i in unvectorized_range(Self::LEN) {
            (least, most) = (least.min(self.x[i]), most.max(self.x[i]));
            squares += self.x[i] * self.x[i];
            greatest = greatest.max(self.importance[i]);
        }
        let typical = (squares / Self::LEN as f32 + f32::MIN_POSITIVE).map(f32::sqrt);
        let (per_typical, per_greatest) = (typical.inverse(), greatest.inverse());
        let mut total = F32x16::ZERO;
        for i in unvectorized_range(Self::LEN) {
            // Plain least squares would neglect the large weights, whose errors hurt a model most,
            // so they get extra importance. A table gets more of it, because its outer levels are
            // far apart.
            let size = self.x[i].map(f32::abs) * per_typical;
            let emphasis = if F::SCHEME.table.is_some() {
                size * size + size
            } else {
                size
            };
            let given = (self.importance[i] * per_greatest).max(MIN_IMPORTANCE);
            self.importance[i] = given * (emphasis + 1.0);
            total += self.importance[i];
        }
        let (unit, mut mean) = (total.inverse(), F32x16::ZERO);
        for i in unvectorized_range(Self::LEN) {
            self.importance[i] = self.importance[i] * unit;
            if Self::HAS_MIN {
                mean += self.importance[i] * self.x[i];
            }
        }
        for i in unvectorized_range(Self::LEN) {
            self.moment[i] = self.importance[i] * (self.x[i] - mean);
        }
        // Without the barrier, the compiler permutes these lanes in every iteration of the first
        // loop.
        (self.least, self.most, self.mean) = std::hint::black_box((least, most, mean));
    }

    /// The best grid that was found, with its scale and min still unrounded.
    #[inline(always)]
    fn search(&self, starts: usize) -> QuantGrid {
        let mut best = BestFit::new(self.start(0, starts));
        for start in 0..starts {
            best.keep_if_better(self.refit(self.start(start, starts)));
        }
        best.keep_if_better(self.refit(best.grid));
        best.grid
    }

    /// Returns starting grid `index` of `starts`. On it, the group's range falls a little short of
    /// the outermost levels or goes a little beyond them.
    #[inline(always)]
    fn start(&self, index: usize, starts: usize) -> QuantGrid {
        let (lowest, highest) = (Self::level(0), Self::level(Self::MAX_CODE));
        // These are in steps of the grid. A finer grid gains more from a lucky fit than it loses by
        // leaving levels unused, so it may fall shorter.
        let (shortest, farthest) = ((1.0 - F::SCHEME.bits as f32) / 2.0, 1.0);
        let beyond = shortest + (farthest - shortest) * (index as f32 + 0.5) / starts as f32;
        if Self::HAS_MIN {
            // The mins of a super-block's groups must all have the same sign.
            let least = if Self::HAS_GROUP_SCALES {
                self.least.min(0.0)
            } else {
                self.least
            };
            let scale = (self.most - least) / (highest + beyond);
            // The grid shifts by up to half a step either way, in an order that is unrelated to
            // that of the stretch.
            let shift = ((index * 5 + 6) % 13) as f32 / 12.0 - 0.5;
            let min = -least - scale * (beyond / 2.0 + shift);
            return QuantGrid { scale, min };
        }
        // The levels reach farther below zero than above, so the largest weight goes there. A table
        // is not symmetric, so the starts alternate between its two ends.
        let extreme = self
            .most
            .select_if_above(-self.least, self.most, self.least);
        let end = if F::SCHEME.table.is_some() && index % 2 == 1 {
            highest
        } else {
            lowest
        };
        let step = (Self::level(1) - lowest) / -lowest;
        QuantGrid {
            scale: extreme / (end * (1.0 + beyond * step)),
            min: F32x16::ZERO,
        }
    }

    /// Rounds to `grid`, and fits a new grid to those codes. The cost is the new grid's error, less
    /// a constant of the group.
    #[inline(always)]
    fn refit(&self, grid: QuantGrid) -> (QuantGrid, F32x16) {
        let inverse = grid.scale.inverse();
        let (mut mean_level, mut squares, mut covariance) =
            (F32x16::ZERO, F32x16::ZERO, F32x16::ZERO);
        for i in unvectorized_range(Self::LEN) {
            let (level, _) = Self::nearest(Self::to_grid_units(self.x[i], grid, inverse));
            let weighted = self.importance[i] * level;
            if Self::HAS_MIN {
                mean_level += weighted;
            }
            squares += weighted * level;
            covariance += self.moment[i] * level;
        }
        let scale = covariance * (squares - mean_level * mean_level).inverse();
        let min = scale * mean_level - self.mean;
        let cost = -scale * covariance;
        if !(Self::HAS_MIN && Self::HAS_GROUP_SCALES) {
            return (QuantGrid { scale, min }, cost);
        }
        // A min below zero cannot be stored, and then the best line is the one through the origin.
        let product = covariance + self.mean * mean_level;
        let slope = product * squares.inverse();
        let grid = QuantGrid {
            scale: min.select_if_above(0.0, scale, slope),
            min: min.max(0.0),
        };
        (
            grid,
            min.select_if_above(0.0, cost, self.mean * self.mean - slope * product),
        )
    }

    #[inline(always)]
    fn error(&self, grid: QuantGrid) -> F32x16 {
        let (inverse, mut sum) = (grid.scale.inverse(), F32x16::ZERO);
        for i in unvectorized_range(Self::LEN) {
            let (level, _) = Self::nearest(Self::to_grid_units(self.x[i], grid, inverse));
            let miss = grid.scale * level - grid.min - self.x[i];
            sum += self.importance[i] * miss * miss;
        }
        sum
    }

    /// Writes the scales and mins that come closest to `ideal`, and returns the grid that they
    /// make.
    #[inline(always)]
    fn store(&self, ideal: QuantGrid, super_blocks: &mut [SuperBlock; LANES]) -> QuantGrid {
        let mut unit = ideal;
        for (index, super_block) in super_blocks[..LANES / Self::PER_SUPER_BLOCK]
            .iter_mut()
            .enumerate()
        {
            let lanes = index * Self::PER_SUPER_BLOCK..(index + 1) * Self::PER_SUPER_BLOCK;
            super_block.scale = Self::super_block_scale(&mut unit.scale.0[lanes.clone()]);
            if Self::HAS_MIN {
                super_block.min = Self::super_block_scale(&mut unit.min.0[lanes]);
            }
        }
        if !Self::HAS_GROUP_SCALES {
            return unit;
        }
        let counts = self.quantize_scales(ideal, unit);
        for lane in 0..LANES {
            let groups = &mut super_blocks[lane / Self::PER_SUPER_BLOCK].groups;
            let (scale, min) = (byte(counts.scale.0[lane]), byte(counts.min.0[lane]));
            let group = lane % Self::PER_SUPER_BLOCK;
            (groups[0][group], groups[1][group]) = match F::SCHEME.group_scale {
                GroupScale::Nibbles => (min << 4 | scale, 0),
                _ => (scale, min),
            };
        }
        QuantGrid {
            scale: unit.scale * counts.scale,
            min: unit.min * counts.min,
        }
    }

    /// Replaces the scales, or the mins, of a super-block's groups by the f16 that they become
    /// multiples of.
    #[inline(always)]
    fn super_block_scale(values: &mut [f32]) -> f16 {
        let larger = |a: f32, b: &f32| if b.abs() > a.abs() { *b } else { a };
        let (least, most) = F::GROUP_SCALES;
        let farthest = if least < 0.0 { least } else { most };
        let limit = f16::MAX.to_f32_const();
        let unit = f16::from_f32((values.iter().fold(0.0, larger) / farthest).clamp(-limit, limit));
        values.fill(unit.to_f32());
        unit
    }

    /// Quantises each group's scale and min to a whole multiple of `unit`. Rounding a scale moves
    /// every level, so the nearest multiple is often not the best, and its neighbours are tried
    /// too.
    #[inline(always)]
    fn quantize_scales(&self, ideal: QuantGrid, unit: QuantGrid) -> QuantGrid {
        let (least, most) = F::GROUP_SCALES;
        let (per_scale, per_min) = (unit.scale.inverse(), unit.min.inverse());
        let min_shifts: &[f32] = if Self::HAS_MIN { &[-0.5, 0.5] } else { &[0.0] };
        let mut best = BestFit::new(QuantGrid {
            scale: F32x16::ZERO,
            min: F32x16::ZERO,
        });
        for shift in [0.0, -1.0, 1.0] {
            let scales = (ideal.scale * per_scale + shift).round_clamped(least, most);
            let scale = unit.scale * scales;
            // This min keeps the middle of the grid where it was.
            let min = ideal.min + (scale - ideal.scale) * (Self::level(Self::MAX_CODE) / 2.0);
            for &shift in min_shifts {
                let mins = (min * per_min + shift).round_clamped(0.0, most);
                let error = self.error(QuantGrid {
                    scale,
                    min: unit.min * mins,
                });
                best.keep_if_better((
                    QuantGrid {
                        scale: scales,
                        min: mins,
                    },
                    error,
                ));
            }
        }
        best.grid
    }

    #[inline(always)]
    fn write_codes(&self, grid: QuantGrid, super_blocks: &mut [SuperBlock; LANES]) {
        let inverse = grid.scale.inverse();
        let (mut codes, mut spare) = ([[0; LANES]; BLOCK], [0; LANES * BLOCK]);
        for i in unvectorized_range(Self::LEN) {
            let (_, nearest) = Self::nearest(Self::to_grid_units(self.x[i], grid, inverse));
            for (code, nearest) in codes[i].iter_mut().zip(nearest.0) {
                *code = byte(nearest);
            }
        }
        let codes = transpose(codes[..Self::LEN].as_flattened_mut(), Self::LEN, &mut spare);
        for (super_block, codes) in super_blocks
            .iter_mut()
            .zip(codes.chunks_exact(F::SCHEME.super_block_len))
        {
            super_block.codes[..codes.len()].copy_from_slice(codes);
        }
    }
}

/// Converts a whole number to a two's complement byte. A cast would saturate, which does not
/// vectorise.
#[inline(always)]
pub fn byte(whole: f32) -> u8 {
    (whole + ROUNDER).to_bits() as u8
}
