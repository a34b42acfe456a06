//! A mixture's routing, and the sorting of its rows. Neither involves the host.

use kiln_ir::{Gating, Op, Route, Value};

use super::Lowering;
use super::buffers::Scratch;
use super::kernel::Kernel;
use crate::blueprint::{BufferId, Launch};
use crate::schedule::{Gemm, MOST_THREADS, THREADS};

impl Lowering<'_> {
    pub(super) fn route(&mut self, op: &Route, experts: Value, weights: Value) {
        let (logits, count) = (self.view(op.logits), self.shape(op.logits).count);
        let (experts, weights) = (self.view(experts).buffer, self.view(weights).buffer);
        let bias = op.bias.map(|value| self.vector(value));
        // The typing rules keep `top` within `THREADS`.
        let threads = logits
            .width
            .next_power_of_two()
            .clamp(THREADS, MOST_THREADS);

        let mut kernel = Kernel::with_teams(format!("route-{}", logits.width), threads);
        kernel.rows(count);
        if let Some(groups) = op.groups {
            (kernel.source.int("GROUPS", groups.count))
                .int("TOP_GROUPS", groups.top)
                .int("BEST", groups.best);
        }
        (kernel.source.flag("GROUPED", op.groups.is_some()))
            .flag("SOFTMAX", op.gating == Gating::Softmax)
            .flag("NORMALIZE", op.normalize)
            .int("EXPERTS", logits.width)
            .int("TOP", op.top)
            .code(kernel.io.reader("logit", logits))
            .code(kernel.io.vector_reader("bias", bias, 0.0))
            .code(kernel.io.storer("store_expert", experts, "u32"))
            .code(kernel.io.storer("store_weight", weights, "f32"))
            .include(kiln_shaders::MATH)
            .include(kiln_shaders::ROUTE);
        self.dispatch(kernel, move |step| Launch::light(count.at(step.bounds)));
    }

    /// Sorts rows by `experts` in steps that have more than `beyond`, unless that was just done.
    pub(super) fn group_by_expert(&mut self, experts: Value, beyond: usize) -> BufferId {
        /// A row's own word, at worst a job of three, and one to cover the number of jobs.
        const ROW_WORDS: usize = 5;
        let count = self.shape(experts).count;
        let grouped = self.buffers.rows(Scratch::Grouped, count, ROW_WORDS);
        if self.grouped.replace(experts) == Some(experts) {
            return grouped;
        }
        let Op::Route(route) = self.graph.op_of(experts) else {
            unreachable!("the typing rules ask for a route")
        };
        let mut kernel = Kernel::new("group-experts", MOST_THREADS);
        kernel.rows(count);
        (kernel
            .source
            .int("EXPERTS", self.graph[route.logits].width()))
        .int("TILE_TOKENS", Gemm::DOWN * Gemm::EXPERT_TOKENS)
        .code(kernel.io.index_reader("expert", self.view(experts)))
        .code(kernel.io.storer("store", grouped, "u32"))
        .include(kiln_shaders::GROUP_EXPERTS);
        self.dispatch(kernel, move |step| {
            Launch::light(usize::from(count.at(step.bounds) > beyond))
        });
        grouped
    }
}
