//! Schedules: how the large kernels divide their work. Templates take these numbers as constants.
//!
//! Each kernel has a list of candidates. The first is the default, reasoned from occupancy and from
//! the registers that AMD's compiler reports, and the last is in plain f32. Tuning times them all.
//! A schedule is stored as its text, which only ever selects one of the candidates.

use std::fmt;

use kiln_ir::PAGE;

use super::matrix::LANES;
use super::target::{GpuTarget, Matrices};

/// The most threads that core WebGPU allows in a workgroup.
pub const MAX_THREADS: usize = 256;

/// The workgroup size of the kernels that have no schedule.
pub const THREADS: usize = 64;

/// Past this many tokens, a GEMM's tiles are full enough to beat several passes of the batched
/// GEMV.
pub const MAX_GEMV_TOKENS: usize = 16;

/// Split-KV attention adds splits until a step's tokens times its splits reach this number.
pub const SPLIT_ROWS: usize = 64;

/// The most multiply-adds in one submission of a prefill. They take a third of a second on a weak
/// integrated GPU, and drivers reset the device after two seconds.
pub const SUBMISSION_WORK: usize = 1 << 36;

/// The workgroup memory that is kept free for the lookup tables of weight formats.
const TABLE_BYTES: usize = 1024;

const VECTOR_BYTES: usize = 16;

/// The size of a matmul, and the arithmetic that its weights allow.
#[derive(Clone, Copy)]
pub struct MatMulShape {
    /// The number of strips, summed over all branches.
    pub strips: usize,
    /// The number of 32-column blocks in a row.
    pub blocks: usize,
    pub is_gated: bool,
    pub has_experts: bool,
    /// Whether rounding the weights to f16 loses little.
    pub fits_f16: bool,
    /// Whether the weights' codes can go straight into packed int8 dot products.
    pub fits_int8: bool,
}

/// The type of the multiplications. Sums are always accumulated in f32, or exactly in integers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arithmetic {
    F32,
    F16,
    Int8,
    CoopMatrices(Matrices),
}

/// A schedule for shaders/gemv.wgsl.
#[derive(Clone, Copy, PartialEq)]
pub struct GemvSchedule {
    /// The most tokens that share one pass over the weights.
    pub tokens: usize,
    /// The workgroup size: a power of two, from 32 to [`MAX_THREADS`].
    pub threads: usize,
    /// The number of strips that a workgroup takes. A thread has four rows of each.
    pub unit_strips: usize,
    /// Either `F32` or `Int8`.
    pub arithmetic: Arithmetic,
}

impl GemvSchedule {
    /// The number of tokens that the batched variant takes in one pass.
    pub const BATCH: usize = 8;
    const QUADS: usize = LANES / 4;

    pub fn candidates(target: &GpuTarget, shape: MatMulShape, tokens: usize) -> Vec<Self> {
        // The more blocks a thread has, the smaller the reduction's share of the time, so each gets
        // at least two.
        let useful = Self::QUADS << (shape.blocks / 2).max(1).ilog2();
        let needed = (target.class.threads_in_flight() / shape.strips).next_power_of_two();
        let threads = useful.min(needed.max(64)).clamp(32, MAX_THREADS);
        let variants = match tokens {
            1 => &[(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (2, 1, 2)][..],
            _ => &[(1, 1, 1), (2, 1, 1), (1, 2, 1)],
        };
        // The four threads of a block quantise it together, which needs subgroups.
        let can_quantize = target.has_int8 && target.subgroups.is_some() && shape.fits_int8;
        let kinds = [
            can_quantize.then_some(Arithmetic::Int8),
            Some(Arithmetic::F32),
        ];
        let all = kinds.into_iter().flatten().flat_map(|arithmetic| {
            variants
                .iter()
                .map(move |&(numerator, denominator, unit_strips)| {
                    let mut schedule = Self {
                        tokens,
                        threads: (threads * numerator / denominator).clamp(32, MAX_THREADS),
                        unit_strips,
                        arithmetic,
                    };
                    while schedule.bytes(target, shape) > target.workgroup_bytes {
                        schedule.threads /= 2;
                    }
                    schedule
                })
        });
        distinct(all)
    }

    fn bytes(self, target: &GpuTarget, shape: MatMulShape) -> usize {
        let sums = (1 + usize::from(shape.is_gated)) * self.unit_strips * self.tokens * Self::QUADS;
        let squares = self.max_subgroups(target) * self.tokens * size_of::<f32>();
        (self.max_partials(target) * sums + self.threads) * VECTOR_BYTES + squares + TABLE_BYTES
    }

    pub fn max_subgroups(self, target: &GpuTarget) -> usize {
        self.threads.div_ceil(target.subgroups.unwrap_or(1))
    }

    /// The most partial sums of one quad that are reduced through workgroup memory.
    pub fn max_partials(self, target: &GpuTarget) -> usize {
        self.threads / target.subgroups.unwrap_or(1).clamp(Self::QUADS, 16)
    }
}

/// A schedule for the GEMM kernels; shaders/tiles.wgsl describes the tile.
#[derive(Clone, Copy, PartialEq)]
pub struct GemmSchedule {
    /// The number of threads along a tile's weight rows, each with two quads: 8, 16 or 32.
    pub threads_x: usize,
    /// The number of tokens that a thread takes. Eight times this is a multiple of `threads_x`.
    pub tokens: usize,
    pub arithmetic: Arithmetic,
}

impl GemmSchedule {
    /// The number of threads along a tile's tokens. Each also dequantises four columns of a block.
    pub const THREADS_Y: usize = 8;
    /// An expert gets few of a step's tokens, so its tiles are short.
    pub const EXPERT_TOKENS: usize = 4;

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
            let schedules = tiles.map(|(threads_x, tokens)| Self {
                threads_x,
                tokens,
                arithmetic,
            });
            let fitting = schedules.into_iter().filter(|one| one.fits(target));
            distinct(fitting).into_iter().take(4)
        });
        all.collect()
    }

    fn fits(self, target: &GpuTarget) -> bool {
        let (rows, tokens) = (self.tile_rows(), self.tile_tokens());
        let bytes = match self.arithmetic {
            Arithmetic::F32 => 4 * 32 * (rows + tokens),
            Arithmetic::F16 => 2 * 32 * (rows + tokens),
            Arithmetic::Int8 => 48 * (rows + tokens),
            Arithmetic::CoopMatrices(shape) if self.threads() < shape.subgroup => return false,
            Arithmetic::CoopMatrices(shape) => {
                2 * (32 * (rows + 8) + 40 * tokens) + 4 * shape.size * rows
            }
        };
        bytes + TABLE_BYTES <= target.workgroup_bytes
    }

    pub fn threads(self) -> usize {
        self.threads_x * Self::THREADS_Y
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
        let (all, token_fragments) = (
            self.threads() / shape.subgroup,
            self.tile_tokens() / shape.size,
        );
        let along_tokens = (1 << (all.ilog2() / 2)).min(token_fragments);
        let along_rows = (all / along_tokens).min(self.tile_rows() / shape.size);
        [along_rows, along_tokens]
    }
}

/// A schedule for shaders/attention.wgsl.
#[derive(Clone, Copy, PartialEq)]
pub struct AttentionSchedule {
    /// The number of threads that share four queries: a power of two, up to [`PAGE`].
    pub reduce_width: usize,
    /// The number of such groups of four queries in a workgroup, from 1 to 8.
    pub query_groups: usize,
}

impl AttentionSchedule {
    /// The schedule for a token or two of each sequence. It has a thread for each position of a
    /// page, and only as many query groups as the `gqa_group` query heads of a KV head fill.
    pub fn decode(gqa_group: usize) -> Self {
        let query_groups = gqa_group.div_ceil(4).min(MAX_THREADS / PAGE);
        Self {
            reduce_width: PAGE,
            query_groups,
        }
    }

    /// The candidates for many tokens. The default has the narrowest reduction groups in which a
    /// thread has one chunk of the values, since a thread with more keys reuses each query that it
    /// loads more often.
    pub fn prefill(value_chunks: usize) -> Vec<Self> {
        let narrowest = value_chunks.next_power_of_two().clamp(8, PAGE);
        distinct([(1, 8), (2, 8), (2, 4)].map(|(factor, query_groups)| {
            let reduce_width = (narrowest * factor).min(PAGE);
            let query_groups = (MAX_THREADS / reduce_width).min(query_groups);
            Self {
                reduce_width,
                query_groups,
            }
        }))
    }

    pub fn tile_queries(self) -> usize {
        4 * self.query_groups
    }
}

fn distinct<T: PartialEq>(all: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut list = Vec::new();
    for item in all {
        if !list.contains(&item) {
            list.push(item);
        }
    }
    list
}

impl fmt::Display for Arithmetic {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Int8 => "int8",
            Self::CoopMatrices(_) => "matrices",
        })
    }
}

impl fmt::Display for GemvSchedule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (arithmetic, threads, rows) = (self.arithmetic, self.threads, 4 * self.unit_strips);
        write!(f, "{arithmetic} threads={threads} rows={rows}")
    }
}

impl fmt::Display for GemmSchedule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (rows, tokens) = (self.tile_rows(), self.tile_tokens());
        write!(f, "{} tile={rows}x{tokens}", self.arithmetic)
    }
}

impl fmt::Display for AttentionSchedule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (threads, queries) = (self.reduce_width * self.query_groups, self.tile_queries());
        write!(f, "f32 threads={threads} queries={queries}")
    }
}
