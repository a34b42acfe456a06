//! The causal depthwise convolution. A state slot holds a sequence's last rows of input, oldest
//! first.

use kiln_ir::{self as ir, Value};

use super::rows::RowWriter;
use super::{Kernel, KernelLoader, StepContext};
use crate::memory::Scratch;
use crate::pool::ThreadPool;
use crate::simd::Simd;

pub struct ConvKernel<S> {
    x: Value,
    /// The weights, indexed as `[tap][column]`.
    taps: Vec<f32>,
    dilation: usize,
    /// The number of earlier rows that a slot holds.
    history: usize,
    /// The byte offset of those rows in a slot.
    offset: usize,
    out: RowWriter<S>,
}

impl<S: Simd> ConvKernel<S> {
    pub fn new(s: S, loader: &mut KernelLoader, op: &ir::Conv, result: Value) -> Self {
        let by_column: &[f32] = loader.model.values.all(op.taps);
        let count = by_column.len() / loader.graph[op.x].width();
        let tap = |tap: usize| by_column[tap..].iter().step_by(count).copied();
        Self {
            x: op.x,
            taps: (0..count).flat_map(tap).collect(),
            dilation: op.dilation,
            history: (count - 1) * op.dilation,
            offset: loader.slot(loader.graph[op.slot].width()),
            out: RowWriter::new(s, loader, &op.epilogue, result),
        }
    }
}

impl<S: Simd> Kernel for ConvKernel<S> {
    fn run(&mut self, cx: &StepContext, pool: &mut ThreadPool, _: &mut Scratch) {
        let (x, history, width) = (self.x, self.history, cx.values.width(self.x));
        let (taps, dilation, offset) = (&self.taps, self.dilation, self.offset);
        for sequence in &cx.step.sequences {
            // SAFETY: no other thread is at work. This clears the slot of a new sequence.
            unsafe { cx.slot::<f32>(sequence, offset, 0, history * width) };
        }

        self.out.run(
            cx,
            pool,
            #[inline(always)]
            |row, out| {
                out.fill(0.0);
                for (tap, taps) in taps.chunks_exact(width).enumerate() {
                    let input =
                        earlier_row(cx, (x, offset, history), row, history - tap * dilation);
                    for ((out, x), tap) in out.iter_mut().zip(input).zip(taps) {
                        *out += x * tap;
                    }
                }
            },
        );

        // A sequence's own slot comes last, since the marks' may need its old rows.
        let marks = cx.step.marks.iter().map(|mark| (mark.row, mark.slot));
        let ends = (cx.step.sequences.iter()).map(|it| (it.rows.end - 1, it.slot));
        for (row, slot) in marks.chain(ends) {
            for (at, back) in (0..history).rev().enumerate() {
                let input = earlier_row(cx, (x, offset, history), row, back);
                // SAFETY: no other thread is at work, and a row of a slot only moves to an earlier
                // place.
                unsafe { (cx.state.slots.shared(slot, offset)).part(at * width, width) }
                    .copy_from_slice(input);
            }
        }
    }
}

/// The input that lies `back` tokens before `row`: in this step, or else among the `history` rows at
/// `offset` in its sequence's slot.
#[inline(always)]
fn earlier_row<'a>(
    cx: &'a StepContext,
    (x, offset, history): (Value, usize, usize),
    row: usize,
    back: usize,
) -> &'a [f32] {
    let ((sequence, _), width) = (cx.token(row), cx.values.width(x));
    match back.checked_sub(row - sequence.rows.start) {
        None | Some(0) => cx.values.row(x, row - back),
        Some(before) => {
            let start = offset + 4 * (history - before) * width;
            bytemuck::cast_slice(&cx.state.slots.get(sequence.slot)[start..][..4 * width])
        }
    }
}
