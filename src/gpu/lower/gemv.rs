//! Lowers a matmul for one token or a few.

use std::ops::RangeInclusive;

use kiln_formats::quant::BLOCK;
use kiln_ir::{NormKind, Normalize, Stack};

use super::Lowering;
use super::experts::{ExpertSum, SplitRouter};
use super::fused::{BranchFn, FusedMatMul, WeightReader};
use super::kernel::KernelBuilder;
use super::rounding::{RoundedInput, RoundedOutput};
use super::rows::moments;
use crate::blueprint::Launch;
use crate::matrix::{Decoding, LANES};
use crate::schedule::{Arithmetic, GemvSchedule, GemvShape};
use crate::wgsl::WgslSource;

const MULTIPLY: BranchFn = BranchFn {
    name: "multiply",
    parameters: "job: Job, blocks: vec2u, thread: u32",
    returns: "",
};

/// How the GEMVs of one matmul work together with the kernels before and after them.
#[derive(Default)]
pub struct GemvLinks {
    pub input: Option<RoundedInput>,
    pub output: Option<RoundedOutput>,
    pub split: Option<SplitRouter>,
    pub sum: Option<ExpertSum>,
}

/// Whether the moments of a norm's input are needed before the matmul. They are only if there is a
/// mean to subtract or a bias to add.
pub fn is_early(by: &Normalize) -> bool {
    by.kind == NormKind::Layer || by.bias.is_some()
}

impl Lowering<'_> {
    /// Lowers the variant for steps in which the result's number of rows is within `rows`.
    pub(super) fn gemv(
        &mut self,
        fused: FusedMatMul,
        links: &GemvLinks,
        tokens: usize,
        rows: RangeInclusive<usize>,
    ) {
        let (name, count, cost) = (
            fused.name(&format!("gemv{tokens}")),
            fused.count(),
            fused.cost(),
        );
        let matrices = match fused.op.stack {
            Stack::Experts(_) => 1,
            Stack::Single | Stack::Heads => fused.matrices().len(),
        };
        let mut matmul = fused.matmul_shape();
        matmul.fits_int8 &= links.input.is_some();
        let shape = GemvShape {
            matmul,
            tokens,
            products: count.factor * matrices,
            is_rounded: links.input.is_some_and(|input| input.ready_rows > 0),
            splits: links.split.as_ref().map_or(1, |split| split.splits),
            jobs: links.sum.as_ref().map_or(1, |sum| sum.choices),
        };
        let repeats = count.factor / self.shape(fused.op.x).count.factor;
        let most_rows = count.at(self.capacity.step).min(*rows.end());
        self.scheduled(
            &name,
            GemvSchedule::candidates(self.target, shape),
            |this, schedule| {
                let input = links
                    .input
                    .filter(|_| schedule.arithmetic == Arithmetic::Int8);
                // All the dispatches of one variant share the rounding.
                let need = Some((this.node, this.candidate, tokens));
                if let Some(input) = input.filter(|it| it.ready_rows < most_rows / repeats)
                    && std::mem::replace(&mut this.last_rounding, need) != need
                {
                    let rows = rows.clone();
                    this.round(fused, input, move |count| rows.contains(&count));
                }
                let (kernel, units) = this.gemv_kernel(&name, fused, links, input, schedule);
                let rows = rows.clone();
                this.dispatch(kernel, move |step| match count.at(step.bounds) {
                    count if rows.contains(&count) => {
                        let batches = count.div_ceil(tokens) / shape.jobs;
                        cost.launch(batches * shape.splits * units * matrices, count)
                    }
                    _ => Launch::default(),
                });
            },
        );
    }

    fn gemv_kernel(
        &mut self,
        name: &str,
        fused: FusedMatMul,
        links: &GemvLinks,
        input: Option<RoundedInput>,
        schedule: GemvSchedule,
    ) -> (KernelBuilder, usize) {
        let GemvSchedule {
            tokens,
            threads,
            unit_strips,
            ..
        } = schedule;
        let norm = fused.op.norm.as_ref();
        // Rounded activations have had such a norm already.
        let early = norm.filter(|by| is_early(by) && input.is_none());
        let late = norm.filter(|by| !is_early(by));
        let reduce_width = early.map_or(self.target.shuffle_width(), |_| threads);
        let mut kernel = KernelBuilder::with_reductions(name, threads, reduce_width);

        let (product, decoding) = match (input, tokens) {
            (Some(_), _) => (kiln_shaders::GEMV_INT8, Decoding::Int8),
            (None, 1) => (kiln_shaders::GEMV_SINGLE, Decoding::Floats),
            (None, _) => (kiln_shaders::GEMV_BATCH, Decoding::Floats),
        };
        let reader = WeightReader {
            weight: &[kiln_shaders::GEMV_UNIT, product],
            branch: kiln_shaders::GEMV_BRANCH,
            function: MULTIPLY,
            decoding,
        };
        let units = self.declare(&mut kernel, fused, unit_strips * LANES / 4, Some(reader));
        if let Stack::Experts(experts) = fused.op.stack {
            let (choices, total) = (self.view(experts), self.expert_count(experts));
            kernel.source.code(kernel.io.expert_reader(choices, total));
        }
        match input {
            Some(input) => {
                _ = kernel
                    .source
                    .code(kernel.io.loader("rounded", input.buffer, "vec4u"))
            }
            None => {
                self.declare_gains(&mut kernel, norm);
                let x = self.view(fused.op.x);
                kernel
                    .source
                    .nest("x", kernel.io.quads(x, fused.cols(), BLOCK));
            }
        }
        if let Some(by) = early {
            moments(by, fused.cols(), threads, &mut kernel.source);
        }
        if let Some(by) = late {
            kernel
                .source
                .int("GROUP", fused.cols())
                .float("EPS", by.eps);
        }
        links.declare(&mut kernel);
        // A codebook's lookups would exhaust the registers if a whole block's were in flight, so
        // its loop is not unrolled. That rules out quad broadcasts, whose lane must be a constant.
        let is_rolled = fused.has_codebook();
        (kernel.source.flag("ROLLED", is_rolled))
            .flag("QUAD_SHARED", self.target.subgroups.is_some() && !is_rolled)
            .flag("EARLY_NORM", early.is_some())
            .flag("LATE_NORM", late.is_some())
            .int("TOKENS", tokens)
            .int("UNIT_STRIPS", unit_strips)
            .int("UNROLL", schedule.unroll)
            .int("SUMS", tokens * unit_strips)
            .int("BRANCH_WEIGHTS", fused.weights_per_branch())
            .include(kiln_shaders::GEMV_INPUT)
            .include(kiln_shaders::GEMV);
        (kernel, units)
    }

    /// Declares the `gain` and the `bias` of a matmul's norm, which read four values at a time.
    pub(super) fn declare_gains(&self, kernel: &mut KernelBuilder, norm: Option<&Normalize>) {
        let gain = norm.and_then(|by| by.gain).map(|value| self.vector(value));
        let bias = norm.and_then(|by| by.bias).map(|value| self.vector(value));
        (kernel.source)
            .code(kernel.io.vector_quads("gain", gain, 1.0))
            .code(kernel.io.vector_quads("bias", bias, 0.0));
    }
}

impl GemvLinks {
    fn declare(&self, kernel: &mut KernelBuilder) {
        RoundedOutput::declare(self.output, kernel);
        if let Some(split) = &self.split {
            split.declare_parts(kernel);
        }
        if let Some(ExpertSum {
            choices, epilogue, ..
        }) = &self.sum
        {
            let mut total = WgslSource::default();
            epilogue.declare(&mut kernel.io, &mut total);
            (kernel.source.int("CHOICES", *choices))
                .int("WIDTH", epilogue.shape.width)
                .nest("total", total);
        }
        let jobs = self.sum.as_ref().map_or(1, |sum| sum.choices);
        (kernel.source.flag("SPLIT_K", self.split.is_some()))
            .flag("SUMS_EXPERTS", self.sum.is_some())
            .int(
                "SPLITS",
                self.split.as_ref().map_or(1, |split| split.splits),
            )
            .int("JOB_THREADS", kernel.threads / jobs.next_power_of_two());
    }
}
