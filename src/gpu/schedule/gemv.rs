//! The schedules of a matmul for one token or a few.

use std::fmt;

use kiln_formats::quant::BLOCK;

use super::{Arithmetic, MAX_THREADS, MatMulShape, TABLE_BYTES, THREADS, VECTOR_BYTES, distinct};
use crate::matrix::LANES;
use crate::target::GpuTarget;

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
    /// The number of a thread's blocks whose loads are in flight together. It is 1 in f32.
    pub unroll: usize,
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
                        unroll: 1,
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
        // Threads with many blocks wait for memory in each, unless they load several at once.
        let unrolled = [2, 4].into_iter().filter_map(|unroll| {
            let usual = with(Arithmetic::Int8).next()?;
            let stride = usual.threads / shape.jobs.next_power_of_two() / (2 * Self::QUADS);
            let is_useful = tokens == 1 && unroll * stride <= matmul.blocks / shape.splits;
            is_useful.then_some(Self { unroll, ..usual })
        });
        let int8 = with(Arithmetic::Int8).chain(unrolled);
        let int8 = int8.filter(|_| target.can_round() && matmul.fits_int8);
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

impl fmt::Display for GemvSchedule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (arithmetic, threads, rows) = (self.arithmetic, self.threads, 4 * self.unit_strips);
        write!(f, "{arithmetic} threads={threads} rows={rows}")?;
        match self.unroll {
            1 => Ok(()),
            unroll => write!(f, " unroll={unroll}"),
        }
    }
}
