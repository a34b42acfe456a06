//! Matrix products for one token or a few.

use std::ops::RangeInclusive;

use kiln_formats::quant::BLOCK;
use kiln_ir::{NormKind, Normalize, Stack};

use super::Lowering;
use super::bundle::{Bundle, Hook, Reading};
use super::kernel::{Kernel, View};
use super::rows::moments;
use crate::blueprint::Launch;
use crate::matrix::LANES;
use crate::schedule::{Arithmetic, Gemv};

const MULTIPLY: Hook = Hook {
    name: "multiply",
    parameters: "job: Job, thread: u32",
    returns: "",
};

impl Lowering<'_> {
    /// For steps in which the result has so many `rows`.
    pub(super) fn gemv(&mut self, bundle: Bundle, tokens: usize, rows: RangeInclusive<usize>) {
        let (name, x) = (
            bundle.name(&format!("gemv{tokens}")),
            self.view(bundle.op.x),
        );
        let candidates = Gemv::candidates(self.target, bundle.product(), tokens);
        self.scheduled(&name, candidates, |this, schedule| {
            let (kernel, units) = this.gemv_kernel(&name, bundle, x, schedule);
            let (count, cost, rows) = (bundle.count(), bundle.cost(), rows.clone());
            let jobs = match bundle.op.stack {
                Stack::Experts(_) => 1,
                Stack::Single | Stack::Heads => bundle.matrices().len(),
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
        bundle: Bundle,
        x: View,
        schedule: Gemv,
    ) -> (Kernel, usize) {
        let Gemv { tokens, deep, .. } = schedule;
        let is_bytes = schedule.arithmetic == Arithmetic::Int8;
        // A codebook's lookups would fill the registers if a whole block's were in flight. So its
        // loop stays a loop, in which threads cannot name each other by constants.
        let is_shared = self.target.subgroups.is_some() && !bundle.has_codebook();
        let is_rolled = bundle.has_codebook() || (tokens > 1 && !is_shared);

        let mut kernel = Kernel::with_teams(name, schedule.threads);
        let reading = Reading {
            weight: Some(kiln_shaders::GEMV_WEIGHT),
            piece: kiln_shaders::GEMV_PIECE,
            hook: MULTIPLY,
            is_bytes,
        };
        let units = self.declare(&mut kernel, bundle, deep * LANES / 4, Some(reading));
        if let Stack::Experts(experts) = bundle.op.stack {
            (kernel.source).code(kernel.io.index_reader("expert", self.view(experts)));
        }
        self.prologue(&mut kernel, bundle.op.norm.as_ref(), bundle.cols());
        if is_bytes {
            kernel.source.include(kiln_shaders::BYTES);
        }
        (kernel.source.flag("SHARED", is_shared))
            .flag("ROLLED", is_rolled)
            .int("TOKENS", tokens)
            .int("DEEP", deep)
            .int("SUMS", tokens * deep)
            .int("SIDES", bundle.sides())
            .int("MOST_PARTS", schedule.most_parts(self.target))
            .int("MOST_SUBGROUPS", schedule.most_subgroups(self.target))
            .nest("x", kernel.io.quads(x, bundle.cols(), BLOCK))
            .include(kiln_shaders::GEMV_INPUT)
            .include(kiln_shaders::GEMV);
        (kernel, units)
    }

    /// Declares a GEMV's norm. Only a mean or a bias makes it wait for the moments of its input.
    fn prologue(&self, kernel: &mut Kernel, norm: Option<&Normalize>, cols: usize) {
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
