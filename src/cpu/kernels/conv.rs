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
        let slot_mut = |sequence: &ir::Sequence| -> &mut [f32] {
            // SAFETY: this is only called outside the threads' work, one sequence at a time.
            unsafe { (cx.state.slots.shared(sequence.slot, self.offset)).part(0, history * width) }
        };
        for sequence in cx.step.sequences.iter().filter(|s| s.position == 0) {
            slot_mut(sequence).fill(0.0);
        }

        let (taps, dilation, offset) = (&self.taps, self.dilation, self.offset);
        self.out.run(
            cx,
            pool,
            #[inline(always)]
            |row, out| {
                let (sequence, _) = cx.token(row);
                let slot: &[f32] =
                    bytemuck::cast_slice(&cx.state.slots.get(sequence.slot)[offset..]);
                out.fill(0.0);
                for (tap, taps) in taps.chunks_exact(width).enumerate() {
                    // This index counts from the slot's oldest row; the step's own rows follow the
                    // slot's.
                    let at = row - sequence.rows.start + tap * dilation;
                    let input = match at.checked_sub(history) {
                        Some(own) => cx.values.row(x, sequence.rows.start + own),
                        None => &slot[at * width..],
                    };
                    for ((out, x), tap) in out.iter_mut().zip(input).zip(taps) {
                        *out += x * tap;
                    }
                }
            },
        );

        for sequence in &cx.step.sequences {
            let slot = slot_mut(sequence);
            let (fresh, end) = (history.min(sequence.rows.len()), sequence.rows.end);
            slot.copy_within(fresh * width.., 0);
            let rows = &cx.values.all(x)[(end - fresh) * width..end * width];
            slot[(history - fresh) * width..].copy_from_slice(rows);
        }
    }
}
