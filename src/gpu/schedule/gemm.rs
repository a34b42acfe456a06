//! The schedules of a matmul for many tokens.

use std::fmt;

use kiln_formats::quant::BLOCK;

use super::{Arithmetic, MatMulShape, TABLE_BYTES, distinct, half_tile_bytes, sum_tile_bytes};
use crate::matrix::LANES;
use crate::target::{GpuTarget, Matrices};

/// A schedule for the GEMM kernels; shaders/tiles.wgsl describes the tile.
#[derive(Clone, Copy, PartialEq)]
pub struct GemmSchedule {
    /// The number of threads along a tile's weight rows, each with two quads: 8, 16 or 32.
    pub threads_x: usize,
    /// The number of tokens that a thread takes. Eight times this is a multiple of `threads_x`.
    pub tokens: usize,
    pub arithmetic: Arithmetic,
    /// Only matrix units have a choice here.
    pub feed: Feed,
}

/// How shaders/gemm_coop_matrices.wgsl brings its operands to the matrix units.
#[derive(Clone, Copy, PartialEq)]
pub struct Feed {
    /// The number of half blocks that a thread dequantises at a time.
    pub halves: usize,
    /// The number of blocks in a slice, which divides those of a row.
    pub depth: usize,
    /// The number of slices that workgroup memory holds: 1 or 2.
    pub stages: usize,
}

impl Feed {
    const SIMPLE: Self = Self {
        halves: 1,
        depth: 1,
        stages: 1,
    };
}

impl GemmSchedule {
    /// The number of threads along a tile's tokens. Each also dequantises four columns of a block.
    pub const THREADS_Y: usize = 8;
    /// An expert gets few of a step's tokens, so its tiles are short.
    const EXPERT_TOKENS: usize = 4;

    pub fn candidates(target: &GpuTarget, shape: MatMulShape) -> Vec<Self> {
        /// With fewer rows, wide tiles would be too few to fill a card.
        const WIDE_ROWS: usize = 1024;
        let is_wide = shape.is_gated || shape.strips * LANES >= WIDE_ROWS;
        let (preferred, other) = if is_wide { (16, 8) } else { (8, 16) };
        let short = Self::EXPERT_TOKENS;
        let tokens = if shape.has_experts { short } else { 8 };
        let tiles = [
            (preferred, tokens),
            (other, tokens),
            (preferred, short),
            (32, tokens),
            (8, short),
        ];
        let kinds = [
            (target.matrices.map(Arithmetic::CoopMatrices)).filter(|_| shape.fits_f16),
            (target.has_int8 && shape.fits_int8).then_some(Arithmetic::Int8),
            (target.has_f16 && shape.fits_f16).then_some(Arithmetic::F16),
            Some(Arithmetic::F32),
        ];
        let all = kinds.into_iter().flatten().flat_map(|arithmetic| {
            let tiles = match arithmetic {
                // Matrix units outrun dequantisation, so each weight has to meet as many tokens as
                // leave a thread registers to spare, which is more in a wider subgroup. They skip
                // the part of a tile that an expert leaves empty.
                Arithmetic::CoopMatrices(Matrices {
                    size: 16, subgroup, ..
                }) => {
                    let (usual, unusual) = match (shape.has_experts, subgroup) {
                        (true, _) => (8, short),
                        (false, 64..) => (16, 8),
                        (false, _) => (8, 16),
                    };
                    [
                        (preferred, usual),
                        (preferred, unusual),
                        (other, usual),
                        (other, unusual),
                        (8, short),
                    ]
                }
                Arithmetic::CoopMatrices(_) => {
                    [(8, tokens), (16, tokens), (8, 16), (16, short), (8, short)]
                }
                // In a narrow tile a thread copies twice the activations, which in f32 would not
                // stay in the registers of an Apple GPU.
                Arithmetic::F32 if !is_wide => [
                    (8, short),
                    (16, tokens),
                    (8, tokens),
                    (32, tokens),
                    (16, short),
                ],
                _ => tiles,
            };
            let schedules = tiles.map(|(threads_x, tokens)| Self {
                threads_x,
                tokens,
                arithmetic,
                feed: Feed::SIMPLE,
            });
            let fitting = schedules.into_iter().filter(|one| one.fits(target));
            let usual = distinct(fitting).into_iter().take(4);
            usual.chain(Self::fed_faster(arithmetic, shape).filter(|one| one.fits(target)))
        });
        all.collect()
    }

    /// The candidates for matrix units that outrun the usual feed, as those of data-centre cards
    /// may. They have half the barriers, and the first gives each subgroup four times the sums.
    fn fed_faster(arithmetic: Arithmetic, shape: MatMulShape) -> impl Iterator<Item = Self> {
        let tiles = match arithmetic {
            Arithmetic::CoopMatrices(_) => {
                &[(16, 2, 1, 2), (16, 2, 2, 1), (8, 1, 1, 2), (8, 2, 2, 1)][..]
            }
            _ => &[],
        };
        let all = (tiles.iter()).map(move |&(threads_x, halves, depth, stages)| Self {
            threads_x,
            tokens: if shape.has_experts { 8 } else { threads_x },
            arithmetic,
            feed: Feed {
                halves,
                depth,
                stages,
            },
        });
        all.filter(move |one| shape.blocks.is_multiple_of(one.feed.depth))
    }

    fn fits(self, target: &GpuTarget) -> bool {
        let (rows, tokens) = (self.tile_rows(), self.tile_tokens());
        let bytes = match self.arithmetic {
            Arithmetic::F32 => 4 * 32 * (rows + tokens),
            Arithmetic::F16 => 2 * 32 * (rows + tokens),
            Arithmetic::Int8 => 48 * (rows + tokens),
            Arithmetic::CoopMatrices(shape) if self.threads() < shape.subgroup => return false,
            Arithmetic::CoopMatrices(shape) => {
                let Feed { depth, stages, .. } = self.feed;
                let subgroups: usize = self.subgroup_grid(shape).iter().product();
                half_tile_bytes(stages * (rows + tokens), depth * BLOCK)
                    + sum_tile_bytes(subgroups * shape.size, shape.size)
            }
        };
        bytes + TABLE_BYTES <= target.workgroup_bytes
    }

    pub fn threads(self) -> usize {
        match self.arithmetic {
            Arithmetic::CoopMatrices(_) => {
                2 * self.feed.depth * self.tile_rows() / self.feed.halves
            }
            _ => self.threads_x * Self::THREADS_Y,
        }
    }

    /// The number of weight rows in a tile, counting both the gate and the up weights.
    pub fn tile_rows(self) -> usize {
        8 * self.threads_x
    }

    pub fn tile_tokens(self) -> usize {
        self.tokens * Self::THREADS_Y
    }

    /// Returns the number of subgroups along a tile's rows and along its tokens. The squarer a
    /// subgroup's share, the more often it reuses each fragment that it loads.
    pub fn subgroup_grid(self, shape: Matrices) -> [usize; 2] {
        let sides = [self.tile_rows(), self.tile_tokens()];
        let mut grid = [1, 1];
        for _ in 0..(self.threads() / shape.subgroup).ilog2() {
            let longer = usize::from(sides[1] / grid[1] > sides[0] / grid[0]);
            if sides[longer] / grid[longer] > shape.size {
                grid[longer] *= 2;
            }
        }
        grid
    }
}

impl fmt::Display for GemmSchedule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (rows, tokens) = (self.tile_rows(), self.tile_tokens());
        write!(f, "{} tile={rows}x{tokens}", self.arithmetic)?;
        if self.feed != Feed::SIMPLE {
            let (threads, Feed { depth, stages, .. }) = (self.threads(), self.feed);
            write!(f, " threads={threads} depth={depth} stages={stages}")?;
        }
        Ok(())
    }
}
