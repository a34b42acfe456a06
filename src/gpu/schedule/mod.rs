//! Schedules: how the large kernels divide their work. Templates take these numbers as constants.
//!
//! Each kernel has a list of candidates. The first is the default, reasoned from occupancy and from
//! the registers that Mesa's compilers report, and one is in plain f32. Tuning times them all.
//! A schedule is stored as its text, which only ever selects one of the candidates, so a candidate's
//! text must not change.

mod attention;
mod gemm;
mod gemv;

use std::fmt;

use super::target::Matrices;
pub use attention::{AttentionSchedule, AttentionShape, MatrixAttention};
pub use gemm::{Feed, GemmSchedule};
pub use gemv::{GemvSchedule, GemvShape};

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

/// The workgroup memory of shaders/half_tile.wgsl.
fn half_tile_bytes(lines: usize, columns: usize) -> usize {
    2 * lines * (columns + 8)
}

/// The workgroup memory of shaders/sum_tile.wgsl.
fn sum_tile_bytes(lines: usize, columns: usize) -> usize {
    4 * lines * (columns + if columns < 32 { 4 } else { 8 })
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
