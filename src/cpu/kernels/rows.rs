//! The operations that compute each row of their result independently. A work item computes a few
//! whole rows and hands them to the epilogue, which alone implements a map, a RoPE or a cache
//! write.

use kiln_formats::quant::Format;
use kiln_ir::{self as ir, Dim, Op, Value};

use super::epilogue::{OutputTile, TileEpilogue, TileRows};
use super::hadamard::hadamard;
use super::norm::normalize;
use super::{Kernel, KernelLoader, StepContext, streams};
use crate::memory::Scratch;
use crate::pool::ThreadPool;
use crate::simd::{MAX_LANES, Simd, math};

/// The number of elements in a work item: enough to outweigh the cost of scheduling it, and few
/// enough for L1.
const TILE: usize = 2048;

enum RowSource {
    Nothing,
    Columns {
        x: Value,
        start: usize,
    },
    Gather {
        table: (Value, ir::Weight),
        format: &'static Format,
        rows: Value,
    },
    Select(ir::Select),
    Concat(ir::Concat),
    /// With the number of rows in its input.
    Unfold(ir::Unfold, Dim),
    Norm {
        x: Value,
        by: ir::Normalize,
    },
    Sum {
        x: Value,
        rows: usize,
    },
    Mix(ir::Mix),
    Sinkhorn(ir::Sinkhorn),
    Mean(ir::Mean),
    Hadamard(ir::Hadamard),
}

pub struct RowWiseKernel<S> {
    source: RowSource,
    out: RowWriter<S>,
}

impl<S: Simd> RowWiseKernel<S> {
    pub fn new(s: S, loader: &KernelLoader, op: &Op, result: Value) -> Self {
        let mut epilogue = ir::Epilogue::default();
        let source = match op.clone() {
            Op::Map(op) => {
                epilogue.map = Some(op.expr);
                RowSource::Nothing
            }
            Op::Rope(ir::Rope { x, by }) => {
                epilogue.rope = Some(by);
                RowSource::Columns { x, start: 0 }
            }
            Op::Write(ir::Write { x, cache }) => {
                epilogue.store = Some(cache);
                RowSource::Columns { x, start: 0 }
            }
            Op::Gather(op) => {
                let Op::Weight(table) = loader.graph.op_of(op.table).clone() else {
                    unreachable!("only a weight is a matrix")
                };
                epilogue = op.epilogue;
                RowSource::Gather {
                    format: Format::from_name(&table.format).expect("checked with the weights"),
                    table: (op.table, table),
                    rows: op.rows,
                }
            }
            Op::Norm(op) => {
                epilogue = op.epilogue;
                RowSource::Norm { x: op.x, by: op.by }
            }
            Op::Sum(op) => {
                epilogue = op.epilogue;
                RowSource::Sum {
                    x: op.x,
                    rows: op.rows,
                }
            }
            Op::Mix(op) => {
                epilogue = op.epilogue.clone();
                RowSource::Mix(op)
            }
            Op::Sinkhorn(op) => RowSource::Sinkhorn(op),
            Op::Mean(op) => RowSource::Mean(op),
            Op::Hadamard(op) => RowSource::Hadamard(op),
            Op::Slice(ir::Slice { x, start, .. }) => RowSource::Columns { x, start },
            Op::Select(op) => RowSource::Select(op),
            Op::Concat(op) => RowSource::Concat(op),
            Op::Unfold(op) => {
                let rows = loader.rows(op.x);
                RowSource::Unfold(op, rows)
            }
            op => unreachable!("{} has a kernel of its own", op.name()),
        };
        let out = RowWriter::new(s, loader, &epilogue, result);
        Self { source, out }
    }

    #[inline(always)]
    fn compute(&self, cx: &StepContext, row: usize, out: &mut [f32]) {
        let values = cx.values;
        let index = |indices| values.all::<u32>(indices)[row] as usize;
        match &self.source {
            RowSource::Nothing => {}
            RowSource::Columns { x, start } => {
                out.copy_from_slice(&values.row(*x, row)[*start..][..out.len()])
            }
            RowSource::Gather {
                table: (value, table),
                format,
                rows,
            } => {
                let row = index(*rows).min(table.rows - 1);
                cx.packed.row(*value, table, row).decode(format, out);
            }
            RowSource::Select(op) => out.copy_from_slice(values.row(op.x, index(op.rows))),
            RowSource::Concat(op) => {
                let heads = |x| values.row(x, row).chunks_exact(values.width(x) / op.heads);
                let joined = out.chunks_exact_mut(out.len() / op.heads);
                for (out, (left, right)) in joined.zip(heads(op.left).zip(heads(op.right))) {
                    out[..left.len()].copy_from_slice(left);
                    out[left.len()..].copy_from_slice(right);
                }
            }
            RowSource::Unfold(op, rows) => {
                let x = &values.all::<f32>(op.x)[..rows.at(cx.step.bounds()) * values.width(op.x)];
                let indices = &values.all::<f32>(op.indices)[row * op.taps..][..op.taps];
                out.fill(0.0);
                for (tap, &index) in indices.iter().enumerate().filter(|it| *it.1 >= 0.0) {
                    let vector = x.chunks_exact(op.channels).nth(index as usize);
                    let (first, stride) = match op.interleaved {
                        true => (tap, op.taps),
                        false => (tap * op.channels, 1),
                    };
                    let columns = out[first..].iter_mut().step_by(stride);
                    (columns.zip(vector.unwrap_or_default())).for_each(|(out, x)| *out = *x);
                }
            }
            RowSource::Norm { x, by } => {
                normalize(self.out.s, values, by, values.row(*x, row), out)
            }
            RowSource::Mix(op) => {
                let weights = op.weights.map(|weights| values.row(weights, row));
                streams::mix(self.out.s, op, values.row(op.x, row), weights, out)
            }
            RowSource::Sinkhorn(op) => streams::sinkhorn(op, values.row(op.x, row), out),
            RowSource::Hadamard(op) => hadamard(op, values.row(op.x, row), out),
            RowSource::Mean(op) => {
                for (out, group) in out
                    .iter_mut()
                    .zip(values.row(op.x, row).chunks_exact(op.group))
                {
                    *out = math::sum(self.out.s, group) / op.group as f32;
                }
            }
            RowSource::Sum { x, rows } => {
                out.fill(0.0);
                for term in row * rows..(row + 1) * rows {
                    for (out, x) in out.iter_mut().zip(values.row(*x, term)) {
                        *out += x;
                    }
                }
            }
        }
    }
}

impl<S: Simd> Kernel for RowWiseKernel<S> {
    fn run(&mut self, cx: &StepContext, pool: &mut ThreadPool, _: &mut Scratch) {
        self.out.run(
            cx,
            pool,
            #[inline(always)]
            |row, out| self.compute(cx, row, out),
        );
    }
}

/// Produces a result a few whole rows at a time, and applies its epilogue.
struct RowWriter<S> {
    s: S,
    count: Dim,
    width: usize,
    epilogue: TileEpilogue,
}

impl<S: Simd> RowWriter<S> {
    fn new(s: S, loader: &KernelLoader, epilogue: &ir::Epilogue, result: Value) -> Self {
        Self {
            s,
            count: loader.rows(result),
            width: loader.graph[result].width(),
            epilogue: TileEpilogue::new(loader, epilogue, result),
        }
    }

    fn run(
        &self,
        cx: &StepContext,
        pool: &mut ThreadPool,
        compute: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        let (total, stride) = (
            self.count.at(cx.step.bounds()),
            self.width.next_multiple_of(MAX_LANES),
        );
        let height = TILE.div_ceil(stride);
        pool.run(total.div_ceil(height), &|item, scratch| {
            let first = item * height;
            let count = height.min(total - first);
            let tile = OutputTile {
                rows: TileRows::Contiguous { first, count },
                first_col: 0,
                cols: self.width,
                stride,
            };
            let [registers] = scratch.split([self.epilogue.registers() * tile.len()]);
            self.s.vectorize(
                #[inline(always)]
                || {
                    for (row, out) in tile.rows_of(registers) {
                        compute(row, &mut out[..self.width]);
                    }
                },
            );
            // SAFETY: each item has its own rows.
            unsafe { self.epilogue.finish(self.s, cx, &tile, registers) };
        });
    }
}
