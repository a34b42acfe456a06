//! Lowers a matmul for one token or a few.

use std::ops::RangeInclusive;

use kiln_formats::quant::BLOCK;
use kiln_ir::{NormKind, Normalize, Stack};

use super::Lowering;
use super::fused::{BranchFn, FusedMatMul, WeightReader};
use super::kernel::{KernelBuilder, View};
use super::rows::moments;
use crate::blueprint::Launch;
use crate::matrix::LANES;
use crate::schedule::{Arithmetic, GemvSchedule};

const MULTIPLY: BranchFn = BranchFn {
    name: "multiply",
    parameters: "job: Job, thread: u32",
    returns: "",
};

impl Lowering<'_> {
    /// Lowers the variant for steps in which the result's number of rows is within `rows`.
    pub(super) fn gemv(&mut self, fused: FusedMatMul, tokens: usize, rows: RangeInclusive<usize>) {
        let (name, x) = (fused.name(&format!("gemv{tokens}")), self.view(fused.op.x));
        let candidates = GemvSchedule::candidates(self.target, fused.matmul_shape(), tokens);
        self.scheduled(&name, candidates, |this, schedule| {
            let (kernel, units) = this.gemv_kernel(&name, fused, x, schedule);
            let (count, cost, rows) = (fused.count(), fused.cost(), rows.clone());
            let jobs = match fused.op.stack {
                Stack::Experts(_) => 1,
                Stack::Single | Stack::Heads => fused.matrices().len(),
            };
            this.dispatch(kernel, move |step| match count.at(step.bounds) {
                count if rows.contains(&count) => {
                    cost.launch(count.div_ceil(tokens) * units * jobs, count)
                }
                _ => Launch::default(),
            });
        });
    }

    fn gemv_kernel(
        &mut self,
        name: &str,
        fused: FusedMatMul,
        x: View,
        schedule: GemvSchedule,
    ) -> (KernelBuilder, usize) {
        let GemvSchedule {
            tokens,
            unit_strips,
            ..
        } = schedule;
        let is_int8 = schedule.arithmetic == Arithmetic::Int8;
        // A codebook's lookups would exhaust the registers if a whole block's were in flight, so
        // its loop is not unrolled. That rules out quad broadcasts, whose lane must be a constant.
        let is_shared = self.target.subgroups.is_some() && !fused.has_codebook();
        let is_rolled = fused.has_codebook() || (tokens > 1 && !is_shared);

        let mut kernel = KernelBuilder::with_reductions(name, schedule.threads);
        let reader = WeightReader {
            weight: Some(kiln_shaders::GEMV_WEIGHT),
            branch: kiln_shaders::GEMV_BRANCH,
            function: MULTIPLY,
            is_int8,
        };
        let units = self.declare(&mut kernel, fused, unit_strips * LANES / 4, Some(reader));
        if let Stack::Experts(experts) = fused.op.stack {
            (kernel.source).code(
                kernel
                    .io
                    .expert_reader(self.view(experts), self.expert_count(experts)),
            );
        }
        self.prologue(&mut kernel, fused.op.norm.as_ref(), fused.cols());
        if is_int8 {
            kernel.source.include(kiln_shaders::INT8);
        }
        (kernel.source.flag("QUAD_SHARED", is_shared))
            .flag("ROLLED", is_rolled)
            .int("TOKENS", tokens)
            .int("UNIT_STRIPS", unit_strips)
            .int("SUMS", tokens * unit_strips)
            .int("BRANCH_WEIGHTS", fused.weights_per_branch())
            .int("MAX_PARTIALS", schedule.max_partials(self.target))
            .int("MAX_SUBGROUPS", schedule.max_subgroups(self.target))
            .nest("x", kernel.io.quads(x, fused.cols(), BLOCK))
            .include(kiln_shaders::GEMV_INPUT)
            .include(kiln_shaders::GEMV);
        (kernel, units)
    }

    /// Declares a GEMV's fused norm. The moments of the input are needed before the matmul only if
    /// there is a mean to subtract or a bias to add.
    fn prologue(&self, kernel: &mut KernelBuilder, norm: Option<&Normalize>, cols: usize) {
        let is_early = norm.is_some_and(|by| by.kind == NormKind::Layer || by.bias.is_some());
        let gain = norm.and_then(|by| by.gain).map(|value| self.vector(value));
        let bias = norm.and_then(|by| by.bias).map(|value| self.vector(value));
        (kernel.source.flag("EARLY_NORM", is_early))
            .flag("LATE_NORM", norm.is_some() && !is_early)
            .code(kernel.io.vector_quads("gain", gain, 1.0));
        match norm {
            Some(by) if is_early => {
                (kernel.source).code(kernel.io.vector_quads("bias", bias, 0.0));
                moments(by, cols, kernel.threads, &mut kernel.source);
            }
            Some(by) => _ = kernel.source.int("GROUP", cols).float("EPS", by.eps),
            None => {}
        }
    }
}
