//! How the large kernels divide their work. Templates take these numbers as constants, and are
//! meant for any within the stated ranges.
//!
//! The defaults are reasoned from occupancy and from the registers that AMD's compiler reports.
//! None has been timed on a real GPU.

use kiln_ir::PAGE;

use super::matrix::LANES;
use super::target::Target;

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

/// The size of a matrix product.
#[derive(Clone, Copy)]
pub struct Product {
    /// Over all its branches.
    pub strips: usize,
    /// Of 32 columns.
    pub blocks: usize,
    pub has_twins: bool,
    pub has_experts: bool,
}

#[derive(Clone, Copy)]
pub struct Gemv {
    /// The tokens that share a reading of the weights: 1 to 8.
    pub tokens: usize,
    /// A power of two, from 32 to [`MOST_THREADS`].
    pub threads: usize,
}

impl Gemv {
    /// The tokens of the batched variant. With twins, 4 already makes 64 running sums.
    pub const BATCH: usize = 4;
    const QUADS: usize = LANES / 4;

    pub fn choose(target: &Target, product: Product, tokens: usize) -> Self {
        /// Enough to keep the memory of the largest cards busy.
        const THREADS_IN_FLIGHT: usize = 1 << 17;
        // The more blocks a thread has, the less the reduction weighs. Two is the least.
        let useful = Self::QUADS << (product.blocks / 2).max(1).ilog2();
        let needed = (THREADS_IN_FLIGHT / product.strips).next_power_of_two();
        let threads = useful.min(needed.max(64)).clamp(32, MOST_THREADS);
        let mut schedule = Self { tokens, threads };
        let sum_bytes = (2 + usize::from(product.has_twins)) * VECTOR_BYTES;
        let bytes = |schedule: Self| {
            let parts = schedule.most_parts(target) * tokens * Self::QUADS * sum_bytes;
            parts + schedule.threads * VECTOR_BYTES + TABLE_BYTES
        };
        while bytes(schedule) > target.workgroup_bytes {
            schedule.threads /= 2;
        }
        schedule
    }

    /// The most sums of one quad that meet in workgroup memory.
    pub fn most_parts(self, target: &Target) -> usize {
        let width = target.subgroups.unwrap_or(1).max(Self::QUADS);
        self.threads.div_ceil(width)
    }
}

#[derive(Clone, Copy)]
pub struct Gemm {
    /// The threads across a tile, each with two quads of rows: 8, 16 or 32.
    pub across: usize,
    /// The tokens of a thread. Eight times this is a multiple of `across`.
    pub tokens: usize,
}

impl Gemm {
    /// The threads down a tile: one for every four columns of a block.
    pub const DOWN: usize = 8;
    /// An expert gets few of a step's tokens, so its tiles are short.
    pub const EXPERT_TOKENS: usize = 4;

    pub fn choose(target: &Target, product: Product) -> Self {
        /// With fewer rows, wide tiles would be too few to fill a card.
        const WIDE_ROWS: usize = 1024;
        let is_wide = product.has_twins || product.strips * LANES >= WIDE_ROWS;
        let across = if is_wide { 16 } else { 8 };
        let tokens = if product.has_experts {
            Self::EXPERT_TOKENS
        } else {
            8
        };
        let [preferred, narrow, smallest] =
            [(across, tokens), (8, tokens), (8, Self::EXPERT_TOKENS)]
                .map(|(across, tokens)| Self { across, tokens });
        let fits = |schedule: &Self| {
            let vectors = 2 * 32 * schedule.across + 8 * schedule.tile_tokens();
            vectors * VECTOR_BYTES + TABLE_BYTES <= target.workgroup_bytes
        };
        [preferred, narrow]
            .into_iter()
            .find(fits)
            .unwrap_or(smallest)
    }

    pub fn threads(self) -> usize {
        self.across * Self::DOWN
    }

    pub fn tile_tokens(self) -> usize {
        self.tokens * Self::DOWN
    }
}

#[derive(Clone, Copy)]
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

    /// For many tokens: the narrowest teams in which a thread has one chunk of the values, since
    /// a thread that has more keys uses each query that it loads more often.
    pub fn prefill(value_chunks: usize) -> Self {
        let team = value_chunks.next_power_of_two().clamp(8, PAGE);
        let teams = (MOST_THREADS / team).min(8);
        Self { team, teams }
    }

    pub fn tile_queries(self) -> usize {
        4 * self.teams
    }
}
