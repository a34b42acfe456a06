//! Lowers MoE routing, and the sorting of rows by expert. Neither needs a round trip to the host.

use kiln_ir::{Gating, Op, Route, Value};

use super::Lowering;
use super::buffers::ScratchKind;
use super::kernel::KernelBuilder;
use crate::blueprint::{BufferId, Launch};
use crate::schedule::{GemmSchedule, MAX_THREADS, THREADS};

impl Lowering<'_> {
    pub(super) fn route(&mut self, op: &Route, experts: Value, weights: Value) {
        let (logits, count) = (self.view(op.logits), self.shape(op.logits).count);
        let (experts, weights) = (self.view(experts).buffer, self.view(weights).buffer);
        let bias = op.bias.map(|value| self.vector(value));
        // The typing rules keep `top` within `THREADS`.
        let threads = logits.width.next_power_of_two().clamp(THREADS, MAX_THREADS);

        let mut kernel = KernelBuilder::with_reductions(format!("route-{}", logits.width), threads);
        kernel.rows(count);
        if let Some(groups) = op.groups {
            (kernel.source.int("GROUPS", groups.count))
                .int("TOP_GROUPS", groups.top)
                .int("GROUP_TOP_K", groups.best);
        }
        (kernel.source.flag("GROUPED", op.groups.is_some()))
            .flag("SOFTMAX", op.gating == Gating::Softmax)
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

    /// Sorts the rows by `experts` in steps that have more than `gemv_rows` rows. If the last sort
    /// was by the same value, its result is reused.
    pub(super) fn group_by_expert(&mut self, experts: Value, gemv_rows: usize) -> BufferId {
        /// Each row needs one word for itself, at worst three for a job of its own, and one to
        /// cover the count of jobs.
        const ROW_WORDS: usize = 5;
        let count = self.shape(experts).count;
        let grouped = self.buffers.rows(ScratchKind::Grouped, count, ROW_WORDS);
        if self.grouped.replace(experts) == Some(experts) {
            return grouped;
        }
        let Op::Route(route) = self.graph.op_of(experts) else {
            unreachable!("the typing rules ask for a route")
        };
        let mut kernel = KernelBuilder::new("group-experts", MAX_THREADS);
        kernel.rows(count);
        (kernel
            .source
            .int("EXPERTS", self.graph[route.logits].width()))
        .int(
            "TILE_TOKENS",
            GemmSchedule::THREADS_Y * GemmSchedule::EXPERT_TOKENS,
        )
        .code(
            kernel
                .io
                .expert_reader(self.view(experts), self.expert_count(experts)),
        )
        .code(kernel.io.storer("store", grouped, "u32"))
        .include(kiln_shaders::GROUP_EXPERTS);
        self.dispatch(kernel, move |step| {
            Launch::light(usize::from(count.at(step.bounds) > gemv_rows))
        });
        grouped
    }
}
