//! A kernel for each operation.

mod attention;
mod block_pool;
mod conv;
mod epilogue;
mod hadamard;
mod indexer;
mod int16_attention;
mod int16_products;
mod matmul;
mod ngram;
mod norm;
mod panel;
mod products;
mod recurrent;
mod route;
mod rows;
mod selective_scan;
mod softmax;
mod sparse_attention;
mod streams;
mod strip;
mod transpose;
mod unpack;

use bytemuck::Pod;
use kiln_ir::{Bounds, Dim, Graph, Node, Op, Sequence, Step, Value};

use super::memory::Scratch;
use super::packed::Packed;
use super::pool::ThreadPool;
use super::simd::Simd;
use super::state::StateMemory;
use super::values::Values;

pub trait Kernel: Send {
    /// Runs the kernel for one step. `staging` is the memory that its threads share between two
    /// phases.
    fn run(&mut self, cx: &StepContext, pool: &mut ThreadPool, staging: &mut Scratch);

    /// The bytes of `staging` for the largest step, if they grow with the step.
    fn staging_bytes(&self, _: Bounds) -> usize {
        0
    }

    /// The bytes read and the arithmetic done by the run that has just ended, for profiling.
    fn work(&self, _: &StepContext) -> Work {
        Work::default()
    }
}

#[derive(Default)]
pub struct Work {
    /// The bytes of weights and state that were read.
    pub bytes: usize,
    pub multiply_adds: usize,
}

/// The memory of a loaded program.
pub struct ProgramMemory {
    pub values: Values,
    pub packed: Packed,
    pub state: StateMemory,
}

/// What a kernel sees during a step.
pub struct StepContext<'a> {
    pub values: &'a Values,
    pub packed: &'a Packed,
    pub state: &'a StateMemory,
    pub step: &'a Step,
    /// For each token, the index of its sequence.
    pub owners: &'a [usize],
}

impl StepContext<'_> {
    /// A token's sequence and position.
    #[inline(always)]
    fn token(&self, row: usize) -> (&Sequence, usize) {
        let sequence = &self.step.sequences[self.owners[row]];
        (sequence, sequence.position + row - sequence.rows.start)
    }

    /// Items `start..start + len` of a kernel's part of a sequence's slot, which starts at the byte
    /// `offset`. They are zero at the start of the sequence.
    ///
    /// # Safety
    /// Nothing else may use these items at the same time. No two sequences have the same slot.
    #[expect(clippy::mut_from_ref, reason = "the caller has the items to itself")]
    unsafe fn slot<T: Pod>(
        &self,
        sequence: &Sequence,
        offset: usize,
        start: usize,
        len: usize,
    ) -> &mut [T] {
        // SAFETY: the caller has these items to itself.
        let state = unsafe { (self.state.slots.shared(sequence.slot, offset)).part(start, len) };
        if sequence.position == 0 {
            state.fill(T::zeroed());
        }
        state
    }

    /// Copies those items to the slot of the token's [mark](kiln_ir::Mark), if it has one.
    ///
    /// # Safety
    /// As for [`Self::slot`]. No mark has the slot of a sequence or of another mark.
    #[inline(always)]
    unsafe fn keep_if_marked<T: Pod>(&self, row: usize, offset: usize, start: usize, state: &[T]) {
        if let Some(slot) = self.step.marked_slot(row) {
            // SAFETY: the caller has these items to itself.
            unsafe { (self.state.slots.shared(slot, offset)).part(start, state.len()) }
                .copy_from_slice(state);
        }
    }
}

/// What a kernel sees while it is made.
pub struct KernelLoader<'a> {
    pub graph: &'a Graph,
    pub model: &'a mut ProgramMemory,
}

impl KernelLoader<'_> {
    pub fn kernel<S: Simd>(&mut self, s: S, node: &Node) -> Box<dyn Kernel> {
        let result = node.results[0];
        match &node.op {
            Op::MatMul(op) => Box::new(matmul::MatMulKernel::new(s, self, op, &node.results)),
            Op::Attention(op) => Box::new(attention::AttentionKernel::new(s, self, op, result)),
            Op::Route(op) => Box::new(route::RouteKernel::new(self, op, &node.results)),
            Op::Conv(op) => Box::new(conv::ConvKernel::new(s, self, op, result)),
            Op::SsmScan(op) if op.decays_by_row(self.graph) => Box::new(
                selective_scan::SelectiveScanKernel::new(s, self, op, result),
            ),
            Op::SsmScan(op) => Box::new(recurrent::ScanKernel::ssm(s, self, op, result)),
            Op::DeltaRule(op) => Box::new(recurrent::ScanKernel::delta(s, self, op, result)),
            Op::NgramLookup(op) => Box::new(ngram::NgramKernel::new(self, op, result)),
            Op::Pool(op) => Box::new(block_pool::BlockPoolKernel::new(s, self, op, result)),
            Op::Indexer(op) => Box::new(indexer::IndexerKernel::new(s, self, op, result)),
            Op::SparseAttention(op) => Box::new(sparse_attention::SparseAttentionKernel::new(
                s, self, op, result,
            )),
            op => Box::new(rows::RowWiseKernel::new(s, self, op, result)),
        }
    }

    /// The row count of an array, or of what is written to a KV cache.
    fn rows(&self, value: Value) -> Dim {
        self.graph[value]
            .rows()
            .map_or(Dim::TOKENS, |rows| rows.count)
    }

    /// Makes room for `len` numbers in every slot, and returns the byte at which they start.
    fn slot(&mut self, len: usize) -> usize {
        self.model.state.slots.widen(4 * len)
    }
}

/// Returns the name of a node's kernel in a profile.
pub fn name(graph: &Graph, node: &Node) -> String {
    let mut name = node.op.name().to_owned();
    for &operand in &node.operands {
        if let Op::Weight(weight) = graph.op_of(operand) {
            name += &format!(" {}:{}x{}", weight.format, weight.rows, weight.cols);
        }
    }
    name
}
