//! Schedules: how the large kernels divide their work. Templates take these numbers as constants.
//!
//! Each kernel has a list of candidates. The first is the default, reasoned from occupancy and from
//! the registers that Mesa's compilers report, and one is in plain f32. Tuning times them all.
//! A schedule is stored as its text, which only ever selects one of the candidates.

use std::fmt;

use kiln_formats::quant::BLOCK;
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

/// A matmul as a GEMV sees it.
#[derive(Clone, Copy)]
pub struct GemvShape {
    pub matmul: MatMulShape,
    /// The most tokens that share one pass over the weights.
    pub tokens: usize,
    /// The number of matrices of that shape that one token is multiplied by.
    pub products: usize,
    /// Whether the input is there as int8 already.
    pub is_rounded: bool,
    /// The number of workgroups that divide the blocks of a strip.
    pub splits: usize,
    /// The number of experts that one workgroup multiplies side by side.
    pub jobs: usize,
}

/// A schedule for shaders/gemv.wgsl.
#[derive(Clone, Copy, PartialEq)]
pub struct GemvSchedule {
    /// The most tokens that share one pass over the weights.
    pub tokens: usize,
    /// The workgroup size: a power of two, up to [`MAX_THREADS`].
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

    pub fn candidates(target: &GpuTarget, shape: GemvShape) -> Vec<Self> {
        /// A matmul takes long enough to hide a dispatch that rounds its input if it has this many
        /// weights for each thread that the device keeps in flight.
        const LONG: usize = 512;
        let GemvShape { matmul, tokens, .. } = shape;
        let in_flight = target.class.threads_in_flight();
        // The more blocks a thread has, the smaller the reduction's share of the time, so each gets
        // at least two.
        let useful = Self::QUADS << (matmul.blocks / shape.splits / 2).max(1).ilog2();
        let needed = (in_flight / matmul.strips).next_power_of_two();
        let threads = useful.min(needed.max(THREADS)) * shape.jobs.next_power_of_two();
        let variants = match tokens {
            1 => &[(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (2, 1, 2)][..],
            _ => &[(1, 1, 1), (2, 1, 1), (1, 2, 1)],
        };
        // A workgroup fills a subgroup of 64, and has a thread for each quad of each job.
        let least = THREADS.max(2 * Self::QUADS * shape.jobs.next_power_of_two());
        let with = |arithmetic| {
            variants
                .iter()
                .map(move |&(numerator, denominator, unit_strips)| {
                    let threads = threads.clamp(least, MAX_THREADS) * numerator / denominator;
                    let mut schedule = Self {
                        tokens,
                        threads: threads.clamp(least, MAX_THREADS),
                        unit_strips,
                        arithmetic,
                    };
                    while schedule.bytes(target, shape) > target.workgroup_bytes {
                        schedule.threads /= 2;
                    }
                    schedule
                })
        };
        let matrices = shape.products << usize::from(matmul.is_gated);
        let weights = matrices * matmul.strips * LANES * matmul.blocks * BLOCK;
        let prefers_int8 = shape.is_rounded || tokens > 1 || weights >= LONG * in_flight;
        let int8 = with(Arithmetic::Int8).filter(|_| target.can_round() && matmul.fits_int8);
        match prefers_int8 {
            true => distinct(int8.chain(with(Arithmetic::F32))),
            false => distinct(with(Arithmetic::F32).chain(int8)),
        }
    }

    fn bytes(self, target: &GpuTarget, shape: GemvShape) -> usize {
        let (quads, width) = (self.unit_strips * Self::QUADS, target.shuffle_width());
        let sums = (1 + usize::from(shape.matmul.is_gated)) * self.tokens * quads;
        let partial_width = width
            .min(self.threads / shape.jobs.next_power_of_two())
            .clamp(Self::QUADS, 16);
        let vectors = self.threads / partial_width * sums + self.threads + shape.jobs * quads;
        let squares = self.threads.div_ceil(width) * self.tokens * size_of::<f32>();
        vectors * VECTOR_BYTES + squares + TABLE_BYTES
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
                let subgroups: usize = self.subgroup_grid(shape).iter().product();
                half_tile_bytes(rows + tokens, BLOCK) + 4 * subgroups * shape.size * shape.size
            }
        };
        bytes + TABLE_BYTES <= target.workgroup_bytes
    }

    pub fn threads(self) -> usize {
        match self.arithmetic {
            // A thread dequantises half a block of one row.
            Arithmetic::CoopMatrices(_) => 2 * self.tile_rows(),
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
        let (all, token_fragments) = (
            self.threads() / shape.subgroup,
            self.tile_tokens() / shape.size,
        );
        let along_tokens = (1 << (all.ilog2() / 2)).min(token_fragments);
        let along_rows = (all / along_tokens).min(self.tile_rows() / shape.size);
        [along_rows, along_tokens]
    }
}

#[derive(Clone, Copy)]
pub struct AttentionShape {
    /// The number of query heads, and how many of them share a KV head.
    pub heads: usize,
    pub gqa_group: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum AttentionSchedule {
    /// For shaders/attention.wgsl.
    Floats {
        /// The number of threads that share four queries: a power of two, up to [`PAGE`].
        reduce_width: usize,
        /// The number of such groups of four queries in a workgroup, from 1 to 8.
        query_groups: usize,
    },
    /// For shaders/attention_coop_matrices.wgsl.
    CoopMatrices { matrices: Matrices, queries: usize },
}

impl AttentionShape {
    /// The columns of Q that matrix units multiply.
    pub fn padded_key_dim(self) -> usize {
        self.key_dim.next_multiple_of(AttentionSchedule::PATCH)
    }
}

impl AttentionSchedule {
    /// The most queries in a tile of a default schedule for many tokens.
    pub const PREFILL_QUERIES: usize = 32;
    /// With matrices, the columns of keys or values that are staged at a time, and the side of the
    /// square of results that a subgroup owns.
    pub const SLAB: usize = 64;
    pub const PATCH: usize = 16;

    /// The schedule for a token or two of each sequence. It has a thread for each position of a
    /// page, and only as many query groups as the query heads of a KV head fill.
    pub fn decode(shape: AttentionShape) -> Self {
        Self::Floats {
            reduce_width: PAGE,
            query_groups: shape.gqa_group.div_ceil(4).min(MAX_THREADS / PAGE),
        }
    }

    /// The candidates for many tokens. The first in f32 has the narrowest reduction groups in which
    /// a thread has one chunk of the values, since a thread with more keys reuses each query that
    /// it loads more often. More than four keys would not stay in the registers of an Apple GPU.
    pub fn prefill(target: &GpuTarget, shape: AttentionShape) -> Vec<Self> {
        let tiles = [
            Self::PREFILL_QUERIES,
            2 * Self::PREFILL_QUERIES,
            Self::PATCH,
        ];
        let on_matrices = target.matrices.into_iter().flat_map(|matrices| {
            let fitting = tiles.map(|queries| Self::CoopMatrices { matrices, queries });
            fitting.into_iter().filter(|one| one.fits(target, shape))
        });
        let narrowest = shape
            .value_dim
            .div_ceil(8)
            .next_power_of_two()
            .clamp(16, PAGE);
        let in_floats = [(1, 8), (2, 8), (2, 4)].map(|(factor, query_groups)| {
            let reduce_width = (narrowest * factor).min(PAGE);
            let query_groups = (MAX_THREADS / reduce_width).min(query_groups);
            Self::Floats {
                reduce_width,
                query_groups,
            }
        });
        distinct(on_matrices.chain(in_floats))
    }

    fn fits(self, target: &GpuTarget, shape: AttentionShape) -> bool {
        let queries = self.tile_queries();
        let bytes = half_tile_bytes(queries, shape.padded_key_dim())
            + half_tile_bytes(queries + PAGE, Self::SLAB)
            + queries * (Self::SLAB + 4) * size_of::<f32>()
            + VECTOR_BYTES;
        bytes <= target.workgroup_bytes
            && self.threads() <= target.threads
            && (1..=target.shuffle_width().min(Self::SLAB / 4)).contains(&self.reduce_width())
    }

    pub fn threads(self) -> usize {
        match self {
            Self::Floats {
                reduce_width,
                query_groups,
            } => reduce_width * query_groups,
            Self::CoopMatrices { matrices, queries } => {
                queries * Self::SLAB / (Self::PATCH * Self::PATCH) * matrices.subgroup
            }
        }
    }

    /// The number of threads that share a query.
    pub fn reduce_width(self) -> usize {
        match self {
            Self::Floats { reduce_width, .. } => reduce_width,
            Self::CoopMatrices { queries, .. } => self.threads() / queries,
        }
    }

    pub fn tile_queries(self) -> usize {
        match self {
            Self::Floats { query_groups, .. } => 4 * query_groups,
            Self::CoopMatrices { queries, .. } => queries,
        }
    }
}

/// The workgroup memory of shaders/half_tile.wgsl.
fn half_tile_bytes(lines: usize, columns: usize) -> usize {
    2 * lines * (columns + 8)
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
        let arithmetic = match *self {
            Self::Floats { .. } => Arithmetic::F32,
            Self::CoopMatrices { matrices, .. } => Arithmetic::CoopMatrices(matrices),
        };
        let (threads, queries) = (self.threads(), self.tile_queries());
        write!(f, "{arithmetic} threads={threads} queries={queries}")
    }
}
