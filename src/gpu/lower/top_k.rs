//! The top k of each row of a leading output, so that a step need not read all of it back.

use kiln_ir::Value;

use super::Lowering;
use super::buffers::ScratchKind;
use super::kernel::KernelBuilder;
use crate::blueprint::{Launch, MAX_TOP_K, TopK};

/// The most groups that a row is cut into: enough threads to read it at once, and few enough maxima
/// for one workgroup.
const MAX_GROUPS: usize = 4096;
/// A step with more outputs than this is not a sampling step, and reads back whole rows.
const MAX_OUTPUTS: usize = 256;

impl Lowering<'_> {
    pub(super) fn top_k(&mut self, result: Value) -> TopK {
        let rows = self.view(result);
        let groups = (rows.width / 16).clamp(MAX_TOP_K, MAX_GROUPS);
        let groups = groups.min(rows.width);
        let row_bytes = [groups, rows.width.min(MAX_TOP_K)].map(|keys| 8 * keys);
        let outputs = (self.capacity.step.outputs.min(MAX_OUTPUTS))
            .min(self.target.binding_bytes / row_bytes[0]);
        let maxima = self
            .buffers
            .at_least(ScratchKind::GroupMaxima, outputs * row_bytes[0]);
        let buffer = self
            .buffers
            .at_least(ScratchKind::TopK, outputs * row_bytes[1]);
        let kernel = |name| {
            let mut kernel = KernelBuilder::new(name, MAX_TOP_K);
            (kernel.source.int("WIDTH", rows.width))
                .int("GROUPS", groups)
                .code(kernel.io.reader("score", rows))
                .include(kiln_shaders::SORT_KEY);
            kernel
        };

        let mut first = kernel("best-groups");
        (first.source)
            .code(first.io.storer("store_group_max", maxima, "vec2u"))
            .include(kiln_shaders::TOP_K_GROUPS);
        self.dispatch(first, move |step| {
            Launch::light(step.top_k.min(1) * (step.bounds.outputs * groups).div_ceil(MAX_TOP_K))
        });

        let mut second = kernel("best");
        (second.source)
            .code(second.io.loader("group_max", maxima, "vec2u"))
            .code(second.io.storer("store_top_k", buffer, "vec2u"))
            .include(kiln_shaders::TOP_K);
        self.dispatch(second, |step| {
            Launch::light(step.top_k.min(1) * step.bounds.outputs)
        });
        TopK { buffer, outputs }
    }
}
