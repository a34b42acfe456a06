//! Activations as int8, for a GEMV. shaders/rounding.wgsl describes their layout.
//!
//! The kernel that computes a value rounds it in passing, if a GEMV is about to read it, so that
//! this costs no dispatch. There are two buffers, since a GEMV may read one and write the other.

use kiln_formats::quant::BLOCK;
use kiln_ir::{MatMul, Op, Stack, Value};

use super::Lowering;
use super::buffers::ScratchKind;
use super::fused::FusedMatMul;
use super::gemv::is_early;
use super::kernel::{KernelBuilder, Vector};
use super::rows::moments;
use crate::blueprint::{BufferId, Launch};
use crate::matrix::RowOrder;
use crate::schedule::{MAX_THREADS, THREADS};

/// How many nodes ahead the reader of a value is looked for. Most are leaves.
const LOOKAHEAD: usize = 32;

/// The bytes of a rounded block.
const BLOCK_BYTES: usize = 64;

/// What each of the two buffers holds at this point of a step, and which was used last.
#[derive(Default)]
pub struct RoundedBuffers {
    contents: [Option<Contents>; 2],
    last: usize,
}

#[derive(Clone, Copy)]
struct Contents {
    value: Value,
    gain: Option<Value>,
    /// It is there only in steps in which the value has at most this many rows.
    rows: usize,
}

/// Where a GEMV finds its rounded input.
#[derive(Clone, Copy)]
pub struct RoundedInput {
    pub buffer: BufferId,
    /// With more rows than this in the input, it still has to be rounded.
    pub ready_rows: usize,
}

/// Where a kernel puts its rounded result.
#[derive(Clone, Copy)]
pub struct RoundedOutput {
    buffer: BufferId,
    gain: Option<Vector>,
    width: usize,
}

impl RoundedOutput {
    /// Defines ROUNDS and, if there is an `output`, `round_quad` and `next_gain`.
    pub fn declare(output: Option<Self>, kernel: &mut KernelBuilder) {
        kernel.source.flag("ROUNDS", output.is_some());
        if let Some(Self {
            buffer,
            gain,
            width,
        }) = output
        {
            (kernel.source.int("ROUNDED_QUADS", width / 4)).code(kernel.io.vector_quads(
                "next_gain",
                gain,
                1.0,
            ));
            declare_rounding(kernel, buffer);
        }
    }
}

fn declare_rounding(kernel: &mut KernelBuilder, buffer: BufferId) {
    (kernel.source)
        .code(kernel.io.storer("store_rounded", buffer, "u32"))
        .include(kiln_shaders::INT8)
        .include(kiln_shaders::ROUNDING);
}

/// Returns the gain that a matmul's input is rounded with, or `None` if its norm needs the whole
/// row first, or if it multiplies each head apart.
fn gain_in_passing(op: &MatMul) -> Option<Option<Value>> {
    let is_simple = op.stack != Stack::Heads && !op.norm.as_ref().is_some_and(is_early);
    is_simple.then(|| op.norm.and_then(|by| by.gain))
}

impl Lowering<'_> {
    /// Grows one of the buffers to hold `blocks`, and makes it the one that was used last.
    fn rounded_buffer(&mut self, index: usize, blocks: usize) -> Option<BufferId> {
        let bytes = blocks * BLOCK_BYTES;
        (self.target.can_round() && bytes <= self.target.binding_bytes).then(|| {
            self.rounded.last = index;
            self.buffers.at_least(ScratchKind::Rounded(index), bytes)
        })
    }

    fn fits_int8(&self, op: &MatMul) -> bool {
        let mut weights = op.branches.iter().flat_map(|branch| &branch.weights);
        weights.any(|&weight| {
            self.matrix(weight, RowOrder::Natural)
                .is_ok_and(|it| it.fits_int8())
        })
    }

    /// Finds the buffer for up to `rows` rows of a matmul's input, if it has a use for one.
    pub(super) fn rounded_input(
        &mut self,
        op: &MatMul,
        cols: usize,
        rows: usize,
    ) -> Option<RoundedInput> {
        if !self.fits_int8(op) {
            return None;
        }
        let is_input = |it: &Contents| it.value == op.x && Some(it.gain) == gain_in_passing(op);
        let found =
            (0..2).find(|&index| self.rounded.contents[index].as_ref().is_some_and(is_input));
        let index = found.unwrap_or(1 - self.rounded.last);
        let heads = self.graph[op.x].width() / cols;
        let buffer = self.rounded_buffer(index, rows * heads * cols.div_ceil(BLOCK))?;
        let contents = &mut self.rounded.contents[index];
        contents.take_if(|_| found.is_none());
        let ready_rows = contents.map_or(0, |it| it.rows);
        Some(RoundedInput { buffer, ready_rows })
    }

    /// Finds the buffer for `value`, if a GEMV will want it rounded. The current node must then fill
    /// that in every step in which the value has at most `rows` rows.
    pub(super) fn rounded_output(&mut self, value: Value, rows: usize) -> Option<RoundedOutput> {
        let width = self.graph[value].width();
        // A streamed node runs elsewhere in just those steps.
        if !width.is_multiple_of(BLOCK) || !self.is_resident(self.node) {
            return None;
        }
        let mut ahead = self
            .graph
            .nodes()
            .iter()
            .enumerate()
            .skip(self.node + 1)
            .take(LOOKAHEAD);
        let gain = ahead.find_map(|(index, node)| match &node.op {
            Op::MatMul(op) if op.x == value && self.is_resident(index) && self.fits_int8(op) => {
                gain_in_passing(op)
            }
            _ => None,
        })?;
        let index = 1 - self.rounded.last;
        let buffer = self.rounded_buffer(index, rows * width / BLOCK)?;
        self.rounded.contents[index] = Some(Contents { value, gain, rows });
        let gain = gain.map(|gain| self.vector(gain));
        Some(RoundedOutput {
            buffer,
            gain,
            width,
        })
    }

    /// Dispatches shaders/round.wgsl, in steps in which the input has more than `ready_rows` rows
    /// and `is_needed` holds for the rows of the result.
    pub(super) fn round(
        &mut self,
        fused: FusedMatMul,
        input: RoundedInput,
        is_needed: impl Fn(usize) -> bool + Send + 'static,
    ) {
        let MatMul { x, norm, .. } = fused.op;
        let (raw, shape, results) = (self.view(*x), self.shape(*x), fused.count());
        let (heads, blocks) = (shape.width / fused.cols(), fused.matmul_shape().blocks);
        let early = norm.as_ref().filter(|by| is_early(by));
        let (threads, reduce_width) = early.map_or((THREADS, 1), |_| (MAX_THREADS, MAX_THREADS));
        let name = format!("round-{}", fused.cols());
        let mut kernel = KernelBuilder::with_reductions(name, threads, reduce_width);
        kernel.rows(shape.count);
        self.declare_gains(&mut kernel, norm.as_ref());
        if let Some(by) = early {
            moments(by, fused.cols(), threads, &mut kernel.source);
        }
        declare_rounding(&mut kernel, input.buffer);
        (kernel.source.flag("EARLY_NORM", early.is_some()))
            .int("HEADS", heads)
            .int("BLOCKS", blocks)
            .nest("x", kernel.io.quads(raw, fused.cols(), BLOCK))
            .include(kiln_shaders::ROUND);
        self.dispatch(kernel, move |step| match shape.count.at(step.bounds) {
            rows if rows > input.ready_rows && is_needed(results.at(step.bounds)) => {
                Launch::light(rows * heads * (8 * blocks).div_ceil(threads))
            }
            _ => Launch::default(),
        });
    }
}
