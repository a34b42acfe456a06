//! The lookup of hashed n-grams. The hashes are computed in turn, and then the threads share the
//! rows, each of which is likely to miss every cache.

use kiln_formats::quant::Format;
use kiln_ir::{self as ir, Op, Value};

use super::{Kernel, KernelLoader, StepContext};
use crate::memory::Scratch;
use crate::pool::ThreadPool;

pub struct NgramKernel {
    op: ir::NgramLookup,
    table: ir::Weight,
    format: &'static Format,
    /// The byte offset of the last tokens in a slot.
    offset: usize,
    result: Value,
}

impl NgramKernel {
    pub fn new(loader: &mut KernelLoader, op: &ir::NgramLookup, result: Value) -> Self {
        let Op::Weight(table) = loader.graph.op_of(op.table).clone() else {
            unreachable!("only a weight is a matrix")
        };
        Self {
            op: op.clone(),
            format: Format::from_name(&table.format).expect("checked with the weights"),
            table,
            offset: loader.slot(op.hash.history()),
            result,
        }
    }
}

impl Kernel for NgramKernel {
    fn run(&mut self, cx: &StepContext, pool: &mut ThreadPool, staging: &mut Scratch) {
        let (op, heads, cols) = (&self.op, self.op.hash.sizes.len(), self.table.cols);
        let [rows] = staging.split([cx.step.tokens.len() * heads]);
        for sequence in &cx.step.sequences {
            // SAFETY: no other thread is at work.
            let history = unsafe { cx.slot(sequence, self.offset, 0, op.hash.history()) };
            for row in sequence.rows.clone() {
                let is_token = cx.values.row(op.is_token, row)[0] != 0.0;
                let token = is_token.then_some(cx.step.tokens[row]);
                op.hash.advance(token, history, &mut rows[row * heads..]);
                // SAFETY: no other thread is at work.
                unsafe { cx.keep_if_marked(row, self.offset, 0, history) };
            }
        }
        let result = cx.values.result(self.result);
        pool.run(rows.len(), &|item, _| {
            let row = cx.packed.row(op.table, &self.table, rows[item] as usize);
            // SAFETY: each item has its own head of its own row.
            row.decode(self.format, unsafe { result.part(item * cols, cols) });
        });
    }
}
