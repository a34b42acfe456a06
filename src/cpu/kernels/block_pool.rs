//! Pooling over blocks of positions, as an online softmax of each column.
//!
//! A work item is one vector of columns of one sequence. Its part of the slot is the pool of the
//! current block and, where blocks overlap, the start of the next one's.

use kiln_ir::{self as ir, Value};

use super::softmax::INITIAL_MAX;
use super::{Kernel, KernelLoader, StepContext};
use crate::memory::Scratch;
use crate::pool::ThreadPool;
use crate::simd::{Floats, Simd, math};

pub struct BlockPoolKernel<S> {
    s: S,
    op: ir::Pool,
    /// The byte offset of this layer's state in a slot.
    offset: usize,
    result: Value,
}

impl<S: Simd> BlockPoolKernel<S> {
    /// The numbers in one vector's running maximum, sum of weights and weighted sum.
    const RUNNING: usize = ir::Pool::COLUMN_STATE * S::LANES;

    pub fn new(s: S, loader: &mut KernelLoader, op: &ir::Pool, result: Value) -> Self {
        let vectors = loader.graph[result].width().div_ceil(S::LANES);
        Self {
            s,
            op: op.clone(),
            offset: loader.slot(vectors * Self::item_len(op)),
            result,
        }
    }

    fn item_len(op: &ir::Pool) -> usize {
        Self::RUNNING * (1 + usize::from(op.overlaps))
    }

    /// Adds the columns from `col` on of a token to `running`, and returns their pool so far.
    #[inline(always)]
    fn add(&self, cx: &StepContext, [row, place, col]: [usize; 3], running: &mut [f32]) -> S::F {
        let (s, x) = (self.s, cx.values.row(self.op.x, row));
        let mut gate = s.splat(0.0);
        for (term, start) in [(self.op.gates, col), (self.op.bias, place * x.len() + col)] {
            if let Some(term) = term {
                gate = gate + math::load_or(s, &cx.values.row(term, row)[start..], 0.0);
            }
        }
        let (old, sum) = (s.load(running), s.load(&running[S::LANES..]));
        let weighted = s.load(&running[2 * S::LANES..]);
        let most = old.max(gate);
        let (kept, weight) = (math::exp(s, old - most), math::exp(s, gate - most));
        let sum = sum.mul_add(kept, weight);
        let weighted = weighted.mul_add(kept, weight * math::load_or(s, &x[col..], 0.0));
        for (to, vector) in running
            .chunks_exact_mut(S::LANES)
            .zip([most, sum, weighted])
        {
            vector.store(to);
        }
        weighted / sum
    }
}

impl<S: Simd> Kernel for BlockPoolKernel<S> {
    fn run(&mut self, cx: &StepContext, pool: &mut ThreadPool, _: &mut Scratch) {
        let (this, width, len) = (
            &*self,
            cx.values.width(self.result),
            Self::item_len(&self.op),
        );
        let (result, vectors) = (cx.values.result(this.result), width.div_ceil(S::LANES));
        pool.run(cx.step.sequences.len() * vectors, &|item, _| {
            let (sequence, vector) = (&cx.step.sequences[item / vectors], item % vectors);
            // SAFETY: each item has its own columns.
            let state: &mut [f32] = unsafe { cx.slot(sequence, this.offset, vector * len, len) };
            let col = vector * S::LANES;
            this.s.vectorize(
                #[inline(always)]
                || {
                    for (row, position) in sequence.tokens() {
                        let place = position % this.op.block;
                        if place == 0 {
                            // The first block has none before it, so both pools start empty.
                            for _ in 0..1 + usize::from(position == 0) {
                                state.rotate_left(Self::RUNNING);
                                let empty = &mut state[len - Self::RUNNING..];
                                empty.fill(0.0);
                                empty[..S::LANES].fill(INITIAL_MAX);
                            }
                        }
                        let (own, next) = state.split_at_mut(Self::RUNNING);
                        let mut own_col = col;
                        if this.op.overlaps {
                            this.add(cx, [row, place, col], next);
                            own_col += width;
                        }
                        let pooled = this.add(cx, [row, place, own_col], own);
                        // SAFETY: each item has its own columns of its own rows.
                        let out =
                            unsafe { result.part(row * width + col, S::LANES.min(width - col)) };
                        math::store_part::<S>(pooled, out);
                        // SAFETY: each item has its own columns.
                        unsafe { cx.keep_if_marked(row, this.offset, vector * len, state) };
                    }
                },
            );
        });
    }
}
