//! The schedules of attention.

use std::fmt;

use kiln_ir::PAGE;

use super::{Arithmetic, MAX_THREADS, VECTOR_BYTES, distinct, half_tile_bytes, sum_tile_bytes};
use crate::target::{GpuTarget, Matrices};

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
    CoopMatrices(MatrixAttention),
}

#[derive(Clone, Copy, PartialEq)]
pub struct MatrixAttention {
    pub matrices: Matrices,
    /// The number of queries in a workgroup's tile.
    pub queries: usize,
    /// The queries and the columns of each panel that one subgroup takes.
    pub patch: [usize; 2],
    /// The columns of keys or values that are staged at a time: one or two panels.
    pub slab: usize,
    /// Whether the queries stay in registers, and not in workgroup memory.
    pub holds_queries: bool,
}

impl MatrixAttention {
    /// The columns of a panel, which are also the positions of a page.
    pub const PANEL: usize = PAGE;

    /// Returns those of the schedules that the target can run. Each is given as its queries, its
    /// patch, the panels in its slab, and whether it holds the queries.
    fn fitting(
        target: &GpuTarget,
        shape: AttentionShape,
        schedules: &[(usize, [usize; 2], usize, bool)],
    ) -> impl Iterator<Item = AttentionSchedule> {
        let all = schedules
            .iter()
            .filter_map(move |&(queries, patch, panels, holds_queries)| {
                Some(Self {
                    matrices: target.matrices?,
                    queries,
                    patch,
                    slab: Self::PANEL * panels.min(shape.key_dim.div_ceil(Self::PANEL)),
                    holds_queries,
                })
            });
        all.filter(move |one| one.fits(target, shape))
            .map(AttentionSchedule::CoopMatrices)
    }

    fn threads(self) -> usize {
        self.queries / self.patch[0] * (Self::PANEL / self.patch[1]) * self.matrices.subgroup
    }

    fn fits(self, target: &GpuTarget, shape: AttentionShape) -> bool {
        /// The queries of a wider head would not stay in registers.
        const MAX_HELD_DIM: usize = 256;
        let (queries, threads) = (self.queries, self.threads());
        let staged = if self.holds_queries { 0 } else { queries };
        let bytes = half_tile_bytes(staged, shape.padded_key_dim())
            + half_tile_bytes(queries, Self::PANEL)
            + half_tile_bytes(PAGE, self.slab)
            + sum_tile_bytes(queries, Self::PANEL)
            + VECTOR_BYTES;
        // Each thread copies whole chunks of a slab, and has whole quads of one query.
        bytes <= target.workgroup_bytes
            && (!self.holds_queries || shape.key_dim <= MAX_HELD_DIM)
            && (PAGE..=target.threads.min(PAGE * self.slab / 8)).contains(&threads)
            && (1..=target.shuffle_width().min(Self::PANEL / 4)).contains(&(threads / queries))
    }
}

impl AttentionShape {
    /// The columns of Q that matrix units multiply.
    pub fn padded_key_dim(self) -> usize {
        self.key_dim.next_multiple_of(16)
    }
}

impl AttentionSchedule {
    /// The most queries in a tile of a default schedule for many tokens.
    pub const PREFILL_QUERIES: usize = 32;

    /// The schedule for a token or two of each sequence. It has a thread for each position of a
    /// page, and only as many query groups as the query heads of a KV head fill.
    pub fn decode(shape: AttentionShape) -> Self {
        Self::Floats {
            reduce_width: PAGE,
            query_groups: shape.gqa_group.div_ceil(4).min(MAX_THREADS / PAGE),
        }
    }

    /// The candidates for those few tokens. Matrix units have a page's loads in flight together,
    /// but round the queries and leave most of a tile empty.
    pub fn for_decode(target: &GpuTarget, shape: AttentionShape) -> Vec<Self> {
        let on_matrices = MatrixAttention::fitting(target, shape, &[(16, [16, 16], 2, false)]);
        [Self::decode(shape)]
            .into_iter()
            .chain(on_matrices)
            .collect()
    }

    /// The candidates for many tokens. The first in f32 has the narrowest reduction groups in which
    /// a thread has one chunk of the values, since a thread with more keys reuses each query that
    /// it loads more often. More than four keys would not stay in the registers of an Apple GPU.
    pub fn prefill(target: &GpuTarget, shape: AttentionShape) -> Vec<Self> {
        let on_matrices = MatrixAttention::fitting(
            target,
            shape,
            &[
                (Self::PREFILL_QUERIES, [16, 16], 1, false),
                (64, [16, 16], 1, false),
                (16, [16, 16], 1, false),
                // These load fewer fragments for each product, and need more registers.
                (32, [16, 16], 2, true),
                (64, [16, 32], 2, true),
                (64, [16, 64], 2, true),
            ],
        );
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

    pub fn threads(self) -> usize {
        match self {
            Self::Floats {
                reduce_width,
                query_groups,
            } => reduce_width * query_groups,
            Self::CoopMatrices(schedule) => schedule.threads(),
        }
    }

    /// The number of threads that share a query.
    pub fn reduce_width(self) -> usize {
        match self {
            Self::Floats { reduce_width, .. } => reduce_width,
            Self::CoopMatrices(schedule) => schedule.threads() / schedule.queries,
        }
    }

    pub fn tile_queries(self) -> usize {
        match self {
            Self::Floats { query_groups, .. } => 4 * query_groups,
            Self::CoopMatrices(schedule) => schedule.queries,
        }
    }
}

impl fmt::Display for AttentionSchedule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let arithmetic = match *self {
            Self::Floats { .. } => Arithmetic::F32,
            Self::CoopMatrices(schedule) => Arithmetic::CoopMatrices(schedule.matrices),
        };
        let (threads, queries) = (self.threads(), self.tile_queries());
        write!(f, "{arithmetic} threads={threads} queries={queries}")?;
        if let Self::CoopMatrices(schedule) = self
            && schedule.holds_queries
        {
            let ([rows, columns], slab) = (schedule.patch, schedule.slab);
            write!(f, " patch={rows}x{columns} slab={slab}")?;
        }
        Ok(())
    }
}
