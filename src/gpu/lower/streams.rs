//! Lowers the operations on residual streams.

use kiln_ir::{Mean, Mix, Sinkhorn, Value};

use super::Lowering;
use super::epilogue::EpilogueSupport;
use super::kernel::KernelBuilder;
use super::rows::map_kernel;
use crate::blueprint::Launch;
use crate::schedule::{MAX_THREADS, THREADS};

impl Lowering<'_> {
    pub(super) fn mix(&mut self, op: &Mix, result: Value) {
        let (x, weights) = (self.view(op.x), op.weights.map(|it| self.view(it)));
        let (inputs, width) = (op.inputs, x.width / op.inputs);
        let (epilogue, rest) =
            self.lower_epilogue(&op.epilogue, result, EpilogueSupport::small(true));
        let kernel = map_kernel("mix", |io| {
            let term = |input: usize| {
                let x = io.number(x, "row", &format!("{}u + col % {width}u", input * width));
                let col = format!("col / {width}u * {inputs}u + {input}u");
                match weights {
                    Some(weights) => format!("{} * {x}", io.number(weights, "row", &col)),
                    None => x,
                }
            };
            let terms: Vec<_> = (0..inputs).map(term).collect();
            format!("return {};", terms.join("\n        + "))
        });
        self.for_each_pair(kernel, &epilogue, 0);
        self.store_deferred(rest);
    }

    pub(super) fn sinkhorn(&mut self, op: &Sinkhorn, result: Value) {
        let (mut kernel, count) = (
            KernelBuilder::new("sinkhorn", THREADS),
            self.shape(result).count,
        );
        kernel.rows(count);
        (kernel.source.int("SIZE", op.streams).float("EPS", op.eps))
            .int("ITERATIONS", op.iterations)
            .code(kernel.io.reader("x", self.view(op.x)))
            .code(kernel.io.writer(self.view(result)))
            .include(kiln_shaders::SINKHORN);
        self.dispatch_mergeable(
            kernel,
            Box::new(move |step| Launch::light(count.at(step.bounds).div_ceil(THREADS))),
        );
    }

    pub(super) fn mean(&mut self, op: &Mean, result: Value) {
        let threads = (op.group / 8)
            .next_power_of_two()
            .clamp(THREADS, MAX_THREADS);
        let (mut kernel, shape) = (
            KernelBuilder::with_reductions("mean", threads, threads),
            self.shape(result),
        );
        kernel.rows(shape.count);
        (kernel
            .source
            .int("GROUP", op.group)
            .int("GROUPS", shape.width))
        .code(kernel.io.reader("x", self.view(op.x)))
        .code(kernel.io.writer(self.view(result)))
        .include(kiln_shaders::MEAN);
        self.dispatch(kernel, move |step| {
            Launch::light(shape.elements(step.bounds))
        });
    }
}
