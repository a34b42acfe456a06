//! How the large kernels divide their work. Templates take these numbers as constants.
//!
//! Each kernel has a list of candidates. The first is the default, reasoned from occupancy and from
//! the registers that AMD's compiler reports, and the last is in plain f32. Tuning times them all.
//! A schedule is stored as its text, which only ever selects one of the candidates.

use std::fmt;

use kiln_ir::PAGE;

use super::matrix::LANES;
use super::target::{Matrices, Target};

/// The most threads in a workgroup of core WebGPU.
pub const MOST_THREADS: usize = 256;

/// The threads in a workgroup of the kernels that have no schedule.
pub const THREADS: usize = 64;

/// Past this many tokens, a GEMM's tiles are full enough to beat rounds of the batched GEMV.
pub const MOST_GEMV_TOKENS: usize = 16;

/// Attention splits the cache until a step's tokens times its splits come to this.
pub const SPLIT_ROWS: usize = 64;

/// The multiply-adds in a submission of a prefill: a third of a second on a weak integrated GPU,
/// where drivers reset the device after two.
pub const SUBMISSION_WORK: usize = 1 << 36;

/// Kept free in workgroup memory for the tables of weight formats.
const TABLE_BYTES: usize = 1024;

const VECTOR_BYTES: usize = 16;

/// The size of a matrix product, and what its weights allow.
#[derive(Clone, Copy)]
pub struct Product {
    /// Over all its branches.
    pub strips: usize,
    /// Of 32 columns.
    pub blocks: usize,
    pub has_twins: bool,
    pub has_experts: bool,
    /// Rounding them to f16 loses little.
    pub fits_f16: bool,
    /// Their codes are their levels.
    pub fits_int8: bool,
}

/// What is multiplied. Sums are always f32, or exact.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arithmetic {
    F32,
    F16,
    Int8,
    Matrices(Matrices),
}

#[derive(Clone, Copy, PartialEq)]
pub struct Gemv {
    /// The most tokens that share a reading of the weights.
    pub tokens: usize,
    /// A power of two, from 32 to [`MOST_THREADS`].
    pub threads: usize,
    /// The strips of a workgroup. A thread has four rows of each.
    pub deep: usize,
    /// `F32` or `Int8`.
    pub arithmetic: Arithmetic,
}

impl Gemv {
    /// The tokens of the batched variant.
    pub const BATCH: usize = 8;
    const QUADS: usize = LANES / 4;

    pub fn candidates(target: &Target, product: Product, tokens: usize) -> Vec<Self> {
        // The more blocks a thread has, the less the reduction weighs. Two is the least.
        let useful = Self::QUADS << (product.blocks / 2).max(1).ilog2();
        let needed = (target.class.threads_in_flight() / product.strips).next_power_of_two();
        let threads = useful.min(needed.max(64)).clamp(32, MOST_THREADS);
        let shapes = match tokens {
            1 => &[(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (2, 1, 2)][..],
            _ => &[(1, 1, 1), (2, 1, 1), (1, 2, 1)],
        };
        // The four threads of a block round it together.
        let can_round = target.has_int8 && target.subgroups.is_some() && product.fits_int8;
        let kinds = [can_round.then_some(Arithmetic::Int8), Some(Arithmetic::F32)];
        let all = kinds.into_iter().flatten().flat_map(|arithmetic| {
            shapes.iter().map(move |&(times, over, deep)| {
                let mut schedule = Self {
                    tokens,
                    threads: (threads * times / over).clamp(32, MOST_THREADS),
                    deep,
                    arithmetic,
                };
                while schedule.bytes(target, product) > target.workgroup_bytes {
                    schedule.threads /= 2;
                }
                schedule
            })
        });
        distinct(all)
    }

    fn bytes(self, target: &Target, product: Product) -> usize {
        let sums = (1 + usize::from(product.has_twins)) * self.deep * self.tokens * Self::QUADS;
        let squares = self.most_subgroups(target) * self.tokens * size_of::<f32>();
        (self.most_parts(target) * sums + self.threads) * VECTOR_BYTES + squares + TABLE_BYTES
    }

    pub fn most_subgroups(self, target: &Target) -> usize {
        self.threads.div_ceil(target.subgroups.unwrap_or(1))
    }

    /// The most sums of one quad that meet in workgroup memory.
    pub fn most_parts(self, target: &Target) -> usize {
        self.threads / target.subgroups.unwrap_or(1).clamp(Self::QUADS, 16)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Gemm {
    /// The threads across a tile, each with two quads of rows: 8, 16 or 32.
    pub across: usize,
    /// The tokens of a thread. Eight times this is a multiple of `across`.
    pub tokens: usize,
    pub arithmetic: Arithmetic,
}

impl Gemm {
    /// The threads down a tile: one for every four columns of a block.
    pub const DOWN: usize = 8;
    /// An expert gets few of a step's tokens, so its tiles are short.
    pub const EXPERT_TOKENS: usize = 4;

    pub fn candidates(target: &Target, product: Product) -> Vec<Self> {
        /// With fewer rows, wide tiles would be too few to fill a card.
        const WIDE_ROWS: usize = 1024;
        let is_wide = product.has_twins || product.strips * LANES >= WIDE_ROWS;
        let (preferred, other) = if is_wide { (16, 8) } else { (8, 16) };
        let short = Self::EXPERT_TOKENS;
        let tokens = if product.has_experts { short } else { 8 };
        let tiles = [
            (preferred, tokens),
            (other, tokens),
            (preferred, short),
            (32, tokens),
            (8, short),
        ];
        let kinds = [
            (target.matrices.map(Arithmetic::Matrices)).filter(|_| product.fits_f16),
            (target.has_int8 && product.fits_int8).then_some(Arithmetic::Int8),
            (target.has_f16 && product.fits_f16).then_some(Arithmetic::F16),
            Some(Arithmetic::F32),
        ];
        let all = kinds.into_iter().flatten().flat_map(|arithmetic| {
            let schedules = tiles.map(|(across, tokens)| Self {
                across,
                tokens,
                arithmetic,
            });
            let fitting = schedules.into_iter().filter(|one| one.fits(target));
            distinct(fitting).into_iter().take(4)
        });
        all.collect()
    }

    fn fits(self, target: &Target) -> bool {
        let (rows, tokens) = (self.tile_rows(), self.tile_tokens());
        let bytes = match self.arithmetic {
            Arithmetic::F32 => 4 * 32 * (rows + tokens),
            Arithmetic::F16 => 2 * 32 * (rows + tokens),
            Arithmetic::Int8 => 48 * (rows + tokens),
            Arithmetic::Matrices(shape) if self.threads() < shape.subgroup => return false,
            Arithmetic::Matrices(shape) => {
                2 * (32 * (rows + 8) + 40 * tokens) + 4 * shape.size * rows
            }
        };
        bytes + TABLE_BYTES <= target.workgroup_bytes
    }

    pub fn threads(self) -> usize {
        self.across * Self::DOWN
    }

    /// Counting both twins.
    pub fn tile_rows(self) -> usize {
        8 * self.across
    }

    pub fn tile_tokens(self) -> usize {
        self.tokens * Self::DOWN
    }

    /// The subgroups along a tile's rows and along its tokens. The squarer a subgroup's share, the
    /// more often it uses each fragment that it loads.
    pub fn workers(self, shape: Matrices) -> [usize; 2] {
        let (all, token_fragments) = (
            self.threads() / shape.subgroup,
            self.tile_tokens() / shape.size,
        );
        let along_tokens = (1 << (all.ilog2() / 2)).min(token_fragments);
        let along_rows = (all / along_tokens).min(self.tile_rows() / shape.size);
        [along_rows, along_tokens]
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Attention {
    /// The threads that share four queries: a power of two, up to [`PAGE`].
    pub team: usize,
    /// 1 to 8.
    pub teams: usize,
}

impl Attention {
    /// For a token or two of each sequence: a thread to a position, and only the teams that the
    /// query heads of a KV head fill.
    pub fn decode(sharing: usize) -> Self {
        let teams = sharing.div_ceil(4).min(MOST_THREADS / PAGE);
        Self { team: PAGE, teams }
    }

    /// For many tokens. The default has the narrowest teams in which a thread has one chunk of the
    /// values, since a thread that has more keys uses each query that it loads more often.
    pub fn prefill(value_chunks: usize) -> Vec<Self> {
        let narrowest = value_chunks.next_power_of_two().clamp(8, PAGE);
        distinct([(1, 8), (2, 8), (2, 4)].map(|(times, teams)| {
            let team = (narrowest * times).min(PAGE);
            let teams = (MOST_THREADS / team).min(teams);
            Self { team, teams }
        }))
    }

    pub fn tile_queries(self) -> usize {
        4 * self.teams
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
            Self::Matrices(_) => "matrices",
        })
    }
}

impl fmt::Display for Gemv {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (arithmetic, threads, rows) = (self.arithmetic, self.threads, 4 * self.deep);
        write!(f, "{arithmetic} threads={threads} rows={rows}")
    }
}

impl fmt::Display for Gemm {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (rows, tokens) = (self.tile_rows(), self.tile_tokens());
        write!(f, "{} tile={rows}x{tokens}", self.arithmetic)
    }
}

impl fmt::Display for Attention {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (threads, queries) = (self.team * self.teams, self.tile_queries());
        write!(f, "f32 threads={threads} queries={queries}")
    }
}
