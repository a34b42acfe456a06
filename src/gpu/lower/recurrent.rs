//! Lowers the operations that carry recurrent state from token to token.

use kiln_ir::{Conv, DeltaRule, Pool, Recurrence, SsmScan, Value};

use super::Lowering;
use super::epilogue::EpilogueSupport;
use super::kernel::{KernelBuilder, View};
use crate::blueprint::{Launch, StateBuffer, product};
use crate::schedule::THREADS;

/// The most quads of a column of the state that one thread keeps in registers.
const MAX_THREAD_QUADS: usize = 4;

impl Lowering<'_> {
    /// Declares `sequence`, `load_slot` and `store_slot`, for state slots of `words` words.
    pub(super) fn slots(
        &mut self,
        kernel: &mut KernelBuilder,
        slot: Value,
        words: usize,
        element: &'static str,
    ) {
        let state = StateBuffer {
            group: None,
            is_draft: false,
            places: 0..self.capacity.sequences,
            bytes: 4 * words,
        };
        let buffer = self.buffers.state(slot, state);
        kernel.io.sequences(self.records.stride, &mut kernel.source);
        // The store comes first, so that the one binding is writable.
        (kernel
            .source
            .code(kernel.io.storer("store_slot", buffer, element)))
        .code(kernel.io.loader("load_slot", buffer, element));
    }

    pub(super) fn conv(&mut self, op: &Conv, result: Value) {
        let (x, words) = (self.view(op.x), self.graph[op.slot].width());
        let (epilogue, rest) =
            self.lower_epilogue(&op.epilogue, result, EpilogueSupport::small(false));
        let mut kernel = KernelBuilder::new("conv", THREADS);
        self.slots(&mut kernel, op.slot, words, "f32");
        epilogue.declare(&mut kernel.io, &mut kernel.source);
        (kernel.source.int("WIDTH", x.width))
            .int("HISTORY", words / x.width)
            .int("DILATION", op.dilation)
            .int("EARLIER_TAPS", words / x.width / op.dilation)
            .code(kernel.io.reader("x", x))
            .code(
                kernel
                    .io
                    .vector_reader("tap", Some(self.vector(op.taps)), 0.0),
            )
            .include(kiln_shaders::MATH)
            .include(kiln_shaders::CONV);
        self.dispatch(kernel, move |step| {
            Launch::light((step.sequences.len() * x.width).div_ceil(THREADS))
        });
        self.store_deferred(rest);
    }

    pub(super) fn pool(&mut self, op: &Pool, result: Value) {
        let (x, out) = (self.view(op.x), self.view(result));
        let mut kernel = KernelBuilder::new("pool", THREADS);
        self.slots(&mut kernel, op.slot, Pool::COLUMN_STATE * x.width, "f32");
        let gates = op.gates.map(|gates| self.view(gates));
        let bias = op.bias.map(|bias| self.vector(bias));
        (kernel.source.flag("OVERLAPS", op.overlaps))
            .int("WIDTH", out.width)
            .int("COLUMNS", x.width)
            .int("BLOCK", op.block)
            .code(kernel.io.reader("x", x))
            .code(kernel.io.reader_or("gate", gates, 0.0))
            .code(kernel.io.vector_reader("bias", bias, 0.0))
            .code(kernel.io.writer(out))
            .include(kiln_shaders::POOL);
        self.dispatch(kernel, move |step| {
            Launch::light((step.sequences.len() * out.width).div_ceil(THREADS))
        });
    }

    pub(super) fn ssm_scan(&mut self, op: &SsmScan, result: Value) {
        let (x, (keys, values)) = (self.view(op.xbc), widths(&op.shape));
        let mut kernel =
            KernelBuilder::with_reductions("ssm-scan", THREADS, reduce_width(&op.shape));
        (kernel.source.flag("DELTA", false))
            .flag("DECAYS_BY_ROW", op.decays_by_row(self.graph))
            .code(kernel.io.reader("dt", self.view(op.dt)))
            .code(
                kernel
                    .io
                    .vector_reader("rate", Some(self.vector(op.a)), 0.0),
            )
            .code(
                kernel
                    .io
                    .vector_reader("skip", Some(self.vector(op.d)), 0.0),
            );
        let qkv = [
            x.columns(values + keys, keys),
            x.columns(values, keys),
            x.columns(0, values),
        ];
        self.recurrence(kernel, &op.shape, qkv, op.slot, result);
    }

    pub(super) fn delta_rule(&mut self, op: &DeltaRule, result: Value) {
        let (x, (keys, values)) = (self.view(op.qkv), widths(&op.shape));
        let mut kernel =
            KernelBuilder::with_reductions("delta-rule", THREADS, reduce_width(&op.shape));
        let decay = self.view(op.decay);
        match op.decays_by_row(self.graph) {
            true => {
                let quads = kernel
                    .io
                    .quads(decay, op.shape.key_dim, padded_dim(&op.shape));
                kernel
                    .source
                    .flag("DECAYS_BY_ROW", true)
                    .nest("decays", quads)
            }
            false => {
                (kernel.source.flag("DECAYS_BY_ROW", false)).code(kernel.io.reader("decay", decay))
            }
        };
        (kernel.source.flag("DELTA", true).float("EPS", op.eps))
            .code(kernel.io.reader("beta", self.view(op.beta)));
        let qkv = [
            x.columns(0, keys),
            x.columns(keys, keys),
            x.columns(2 * keys, values),
        ];
        self.recurrence(kernel, &op.shape, qkv, op.slot, result);
    }

    fn recurrence(
        &mut self,
        mut kernel: KernelBuilder,
        shape: &Recurrence,
        [q, k, v]: [View; 3],
        slot: Value,
        result: Value,
    ) {
        let (reduce_width, padded_dim) = (reduce_width(shape), padded_dim(shape));
        let thread_quads = padded_dim / (4 * reduce_width);
        self.slots(&mut kernel, slot, v.width * padded_dim, "vec4f");
        (kernel.source.flag("CYCLIC", shape.cyclic))
            .int("HEADS", shape.heads)
            .int("KEY_HEADS", shape.key_heads)
            .int("KEY_DIM", shape.key_dim)
            .int("VALUE_DIM", shape.value_dim)
            .int("REDUCE_WIDTH", reduce_width)
            .int("THREAD_QUADS", thread_quads)
            .code(kernel.io.reader("value", v))
            .code(kernel.io.writer(self.view(result)))
            .nest("keys", kernel.io.quads(k, shape.key_dim, padded_dim))
            .nest("queries", kernel.io.quads(q, shape.key_dim, padded_dim))
            .include(kiln_shaders::RECURRENCE);
        self.dispatch(kernel, move |step| Launch {
            workgroups: step.sequences.len() * (v.width * reduce_width).div_ceil(THREADS),
            work: product([4, step.bounds.tokens, v.width, padded_dim]),
            bytes: product([4, step.sequences.len(), v.width, padded_dim]),
        });
    }
}

/// Returns the number of threads that share a column of the state.
fn reduce_width(shape: &Recurrence) -> usize {
    (shape.key_dim.div_ceil(4 * MAX_THREAD_QUADS)).next_power_of_two()
}

/// Returns the length of a column of the state, of which each of those threads has whole quads.
fn padded_dim(shape: &Recurrence) -> usize {
    shape.key_dim.next_multiple_of(4 * reduce_width(shape))
}

/// Returns the width of a token's keys, and that of its values.
fn widths(shape: &Recurrence) -> (usize, usize) {
    (
        shape.key_heads * shape.key_dim,
        shape.heads * shape.value_dim,
    )
}
