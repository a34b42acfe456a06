//! Lowers what is particular to MoE layers: routing, the sorting of rows by expert, and the sum of
//! their results. None needs a round trip to the host.

use kiln_ir::{Gating, MatMul, Op, Route, Stack, Value};

use super::Lowering;
use super::buffers::ScratchKind;
use super::epilogue::{Destination, KernelEpilogue};
use super::fused::FusedMatMul;
use super::gemv::is_early;
use super::kernel::KernelBuilder;
use crate::blueprint::{BufferId, Launch};
use crate::schedule::{MAX_GEMV_TOKENS, MAX_THREADS, THREADS};

/// A router's GEMV that is split along K. The kernel that routes adds up the parts, and runs the
/// matmul's epilogue.
#[derive(Clone)]
pub struct SplitRouter {
    pub splits: usize,
    partials: BufferId,
    epilogue: KernelEpilogue,
    /// The epsilon and the width of the RMS norm of its input.
    norm: Option<(f32, usize)>,
}

/// The sum over a token's experts, which their GEMV does in passing.
#[derive(Clone)]
pub struct ExpertSum {
    pub result: Value,
    pub choices: usize,
    pub epilogue: KernelEpilogue,
}

impl SplitRouter {
    fn quads(&self) -> usize {
        self.epilogue.shape.width.div_ceil(4)
    }

    pub fn declare_parts(&self, kernel: &mut KernelBuilder) {
        (kernel.source.int("ROUTER_QUADS", self.quads())).code(kernel.io.storer(
            "store_split",
            self.partials,
            "vec4f",
        ));
    }

    fn declare_join(&self, kernel: &mut KernelBuilder) {
        self.epilogue.declare(&mut kernel.io, &mut kernel.source);
        if let Some((eps, width)) = self.norm {
            kernel.source.float("EPS", eps).int("NORM_WIDTH", width);
        }
        (kernel.source.flag("LATE_NORM", self.norm.is_some()))
            .int("SPLITS", self.splits)
            .int("ROUTER_QUADS", self.quads())
            .int("JOINED_ROWS", MAX_GEMV_TOKENS)
            .code(kernel.io.loader("load_split", self.partials, "f32"));
    }
}

impl Lowering<'_> {
    /// Splits a whole matmul along K, if it is a router's and too small to fill the device.
    pub(super) fn split_router(
        &mut self,
        fused: FusedMatMul,
        result: Value,
    ) -> Option<SplitRouter> {
        /// A split has a block for every four threads of the smallest workgroup.
        const MIN_BLOCKS: usize = THREADS / 4;
        const MAX_SPLITS: usize = 16;
        let (MatMul { norm, stack, .. }, shape) = (fused.op, fused.matmul_shape());
        let epilogue = &fused.branches[0].epilogue;
        let splits = (self.target.class.min_workgroups() / shape.strips)
            .min(shape.blocks / MIN_BLOCKS)
            .min(MAX_SPLITS);
        let can_split = matches!(&self.next_node()?.op, Op::Route(route)
            if route.logits == result && route.given.is_none())
            && splits > 1
            && *stack == Stack::Single
            && !shape.is_gated
            && !norm.as_ref().is_some_and(is_early)
            && epilogue.row_operands() == 0
            && epilogue.rope.is_none();
        let bytes = 16 * MAX_GEMV_TOKENS * splits * (epilogue.shape.width.div_ceil(4) + 1);
        (can_split && bytes <= self.target.binding_bytes).then(|| SplitRouter {
            splits,
            partials: self.buffers.at_least(ScratchKind::Partials, bytes),
            epilogue: epilogue.clone(),
            norm: norm.map(|by| (by.eps, fused.cols())),
        })
    }

    /// Returns the sum that follows a whole matmul, if that is of experts and can do the sum too.
    pub(super) fn expert_sum(&mut self, fused: FusedMatMul, product: Value) -> Option<ExpertSum> {
        /// With more, each would have too few threads of a workgroup.
        const MAX_CHOICES: usize = 16;
        let node = self.next_node()?;
        let (Op::Sum(sum), branch) = (&node.op, &fused.branches[0]) else {
            return None;
        };
        let (result, allocation) = (node.results[0], &self.program.allocation);
        let readers = self
            .graph
            .nodes()
            .iter()
            .filter(|other| other.operands.contains(&product));
        let operands = &self.graph.nodes()[self.node].operands;
        let can_sum = sum.x == product
            && matches!(fused.op.stack, Stack::Experts(_))
            && sum.rows <= MAX_CHOICES
            && sum.epilogue.rope.is_none()
            && sum.epilogue.store.is_none()
            && fused.op.norm.is_none()
            && branch.weights.len() == 1
            && branch.epilogue.rope.is_none()
            && branch.epilogue.shape.width.is_multiple_of(4)
            // The products never reach memory, and the sum must not overwrite what they are made of.
            && readers.count() == 1
            && !self.graph.is_output(product)
            && node.operands.iter().filter(|&&operand| operand == product).count() == 1
            && operands.iter().all(|&x| allocation.buffer(x) != allocation.buffer(result));
        if !can_sum {
            return None;
        }
        let to = Destination::Rows(self.view(result));
        let mut epilogue = KernelEpilogue::plain(self.shape(result), to);
        if let Some(expr) = &sum.epilogue.map {
            self.set_map(&mut epilogue, expr);
        }
        let bindings =
            Self::common_bindings(fused.op) + branch.bindings() + epilogue.row_operands() + 1;
        (bindings <= self.target.storage_buffers).then_some(ExpertSum {
            result,
            choices: sum.rows,
            epilogue,
        })
    }

    pub(super) fn route(&mut self, op: &Route, experts: Value, weights: Value) {
        let (logits, count) = (self.view(op.logits), self.shape(op.logits).count);
        let (experts, weights) = (self.view(experts).buffer, self.view(weights).buffer);
        let bias = op.bias.map(|value| self.vector(value));
        // The typing rules keep `top` within `THREADS`.
        let threads = logits.width.next_power_of_two().clamp(THREADS, MAX_THREADS);

        let mut kernel =
            KernelBuilder::with_reductions(format!("route-{}", logits.width), threads, threads);
        kernel.rows(count);
        let split = self.split_router.take();
        kernel.source.flag("JOINS", split.is_some());
        if let Some(split) = split {
            split.declare_join(&mut kernel);
        }
        if let Some(groups) = op.groups {
            (kernel.source.int("GROUPS", groups.count))
                .int("TOP_GROUPS", groups.top)
                .int("GROUP_TOP_K", groups.best);
        }
        (kernel.source.flag("GROUPED", op.groups.is_some()))
            .flag("SOFTMAX", op.gating == Gating::Softmax)
            .flag("SQRT_SOFTPLUS", op.gating == Gating::SqrtSoftplus)
            .flag("NORMALIZE", op.normalize)
            .int("EXPERTS", logits.width)
            .int("TOP_K", op.top)
            .code(kernel.io.reader("logit", logits))
            .code(kernel.io.vector_reader("bias", bias, 0.0))
            .code(kernel.io.storer("store_expert", experts, "u32"))
            .code(kernel.io.storer("store_weight", weights, "f32"))
            .include(kiln_shaders::MATH)
            .include(kiln_shaders::ROUTE);
        self.dispatch(kernel, move |step| Launch::light(count.at(step.bounds)));
    }

    /// Lowers a router whose experts are given.
    pub(super) fn route_given(&mut self, op: &Route, results: &[Value]) {
        let (logits, count) = (self.view(op.logits), self.shape(op.logits).count);
        let given = self.view(op.given.expect("the caller has checked"));
        let [experts, weights] = [0, 1].map(|index| self.view(results[index]).buffer);
        let mut kernel = KernelBuilder::new("given-experts", THREADS);
        kernel.rows(count);
        (kernel.source.flag("SIGMOID", op.gating == Gating::Sigmoid))
            .flag("NORMALIZE", op.normalize)
            .int("EXPERTS", logits.width)
            .int("TOP_K", op.top)
            .code(kernel.io.reader("logit", logits))
            .code(kernel.io.reader("given", given))
            .code(kernel.io.storer("store_expert", experts, "u32"))
            .code(kernel.io.storer("store_weight", weights, "f32"))
            .include(kiln_shaders::MATH)
            .include(kiln_shaders::GIVEN_EXPERTS);
        self.dispatch(kernel, move |step| {
            Launch::light(count.at(step.bounds).div_ceil(THREADS))
        });
    }

    /// Sorts the rows by `experts` into jobs of up to `tile_tokens`, in steps that have more than
    /// `gemv_rows` rows. If the last sort was the same, its result is reused.
    pub(super) fn group_by_expert(
        &mut self,
        experts: Value,
        gemv_rows: usize,
        tile_tokens: usize,
    ) -> BufferId {
        /// Each row needs one word for itself, at worst three for a job of its own, and one to
        /// cover the count of jobs.
        const ROW_WORDS: usize = 5;
        let count = self.shape(experts).count;
        let grouped = self.buffers.rows(ScratchKind::Grouped, count, ROW_WORDS);
        let need = Some((experts, tile_tokens, self.candidate));
        if std::mem::replace(&mut self.grouped, need) == need {
            return grouped;
        }
        let (choices, total) = (self.view(experts), self.expert_count(experts));
        let mut kernel = KernelBuilder::new("group-experts", MAX_THREADS);
        kernel.rows(count);
        (kernel.source.int("EXPERTS", total))
            .int("TILE_TOKENS", tile_tokens)
            .code(kernel.io.expert_reader(choices, total))
            .code(kernel.io.storer("store", grouped, "u32"))
            .include(kiln_shaders::GROUP_EXPERTS);
        self.dispatch(kernel, move |step| {
            Launch::light(usize::from(count.at(step.bounds) > gemv_rows))
        });
        grouped
    }
}
