//! The causal depthwise convolution. A state slot holds a sequence's last rows of input, oldest
//! first. A work item is some columns of every row, so that a single token has work for many threads.

use std::ops::Range;

use kiln_ir::{self as ir, Value};

use super::epilogue::{OutputTile, TileEpilogue, TileRows};
use super::{Kernel, KernelLoader, StepContext};
use crate::memory::Scratch;
use crate::pool::ThreadPool;
use crate::simd::{MAX_LANES, Simd};

/// The fewest columns in a work item, and the most, whose registers and taps fit in L1.
const COLS: [usize; 2] = [256, 1024];

pub struct ConvKernel<S> {
    s: S,
    x: Value,
    /// The weights, indexed as `[tap][column]`.
    taps: Vec<f32>,
    dilation: usize,
    /// The number of earlier rows that a slot holds.
    history: usize,
    /// The byte offset of those rows in a slot.
    offset: usize,
    epilogue: TileEpilogue,
}

impl<S: Simd> ConvKernel<S> {
    pub fn new(s: S, loader: &mut KernelLoader, op: &ir::Conv, result: Value) -> Self {
        let by_column: &[f32] = loader.model.values.all(op.taps);
        let count = by_column.len() / loader.graph[op.x].width();
        let tap = |tap: usize| by_column[tap..].iter().step_by(count).copied();
        Self {
            s,
            x: op.x,
            taps: (0..count).flat_map(tap).collect(),
            dilation: op.dilation,
            history: (count - 1) * op.dilation,
            offset: loader.slot(loader.graph[op.slot].width()),
            epilogue: TileEpilogue::new(loader, &op.epilogue, result),
        }
    }
}

impl<S: Simd> ConvKernel<S> {
    /// Some columns of the input that lies `back` tokens before `row`: in this step, or else in its
    /// sequence's slot.
    ///
    /// # Safety
    /// No other thread may use these columns of any slot.
    #[inline(always)]
    unsafe fn earlier<'a>(
        &self,
        cx: &'a StepContext,
        row: usize,
        back: usize,
        cols: &Range<usize>,
    ) -> &'a [f32] {
        let ((sequence, _), width) = (cx.token(row), cx.values.width(self.x));
        match back.checked_sub(row - sequence.rows.start) {
            None | Some(0) => &cx.values.row(self.x, row - back)[cols.clone()],
            Some(before) => {
                let slot = cx.state.slots.shared(sequence.slot, self.offset);
                // SAFETY: the caller has the columns to itself.
                unsafe { slot.part((self.history - before) * width + cols.start, cols.len()) }
            }
        }
    }

    /// # Safety
    /// No other thread may have any of these columns.
    unsafe fn convolve(&self, cx: &StepContext, cols: Range<usize>, scratch: &mut Scratch) {
        let (history, width) = (self.history, cx.values.width(self.x));
        let starts = (0..history).map(|at| at * width + cols.start);
        for sequence in &cx.step.sequences {
            for start in starts.clone() {
                // SAFETY: the columns are the caller's. This clears the slot of a new sequence.
                unsafe { cx.slot::<f32>(sequence, self.offset, start, cols.len()) };
            }
        }

        let stride = cols.len().next_multiple_of(MAX_LANES);
        let [registers] = scratch.split([self.epilogue.registers() * stride]);
        for row in 0..cx.step.tokens.len() {
            self.s.vectorize(
                #[inline(always)]
                || {
                    let out = &mut registers[..cols.len()];
                    out.fill(0.0);
                    for (tap, taps) in self.taps.chunks_exact(width).enumerate() {
                        // SAFETY: the columns are the caller's.
                        let input =
                            unsafe { self.earlier(cx, row, history - tap * self.dilation, &cols) };
                        for ((out, x), tap) in out.iter_mut().zip(input).zip(&taps[cols.clone()]) {
                            *out += x * tap;
                        }
                    }
                },
            );
            let tile = OutputTile {
                rows: TileRows::Contiguous {
                    first: row,
                    count: 1,
                },
                first_col: cols.start,
                cols: cols.len(),
                stride,
            };
            // SAFETY: as above.
            unsafe { self.epilogue.finish(self.s, cx, &tile, registers) };
        }

        // A sequence's own slot comes last, since the marks' may need its old rows.
        let marks = cx.step.marks.iter().map(|mark| (mark.row, mark.slot));
        let ends = (cx.step.sequences.iter()).map(|it| (it.rows.end - 1, it.slot));
        for (row, slot) in marks.chain(ends) {
            for (start, back) in starts.clone().zip((0..history).rev()) {
                // SAFETY: as above, and a row of a slot only moves to an earlier place.
                unsafe {
                    let to = (cx.state.slots.shared(slot, self.offset)).part(start, cols.len());
                    to.copy_from_slice(self.earlier(cx, row, back, &cols));
                }
            }
        }
    }
}

impl<S: Simd> Kernel for ConvKernel<S> {
    fn run(&mut self, cx: &StepContext, pool: &mut ThreadPool, _: &mut Scratch) {
        let (this, width) = (&*self, cx.values.width(self.x));
        let cols = width.div_ceil(2 * pool.threads()).clamp(COLS[0], COLS[1]);
        let cols = cols.next_multiple_of(MAX_LANES);
        pool.run(width.div_ceil(cols), &|item, scratch| {
            // SAFETY: each item has its own columns.
            unsafe { this.convolve(cx, item * cols..width.min((item + 1) * cols), scratch) };
        });
    }
}
