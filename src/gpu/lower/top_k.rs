//! The best numbers of each row of the result, so that a step need not read all of it back.

use kiln_ir::Value;

use super::Lowering;
use super::buffers::Scratch;
use super::kernel::Kernel;
use crate::blueprint::{Launch, MAX_TOP_K, TopK};

/// Enough threads to read a row at once, and few enough leaders for one workgroup.
const MOST_GROUPS: usize = 4096;
/// A step with more is no step that samples, and reads whole rows.
const MOST_OUTPUTS: usize = 256;

impl Lowering<'_> {
    pub(super) fn top_k(&mut self, result: Value) -> TopK {
        let rows = self.view(result);
        let groups = (rows.width / 16).clamp(MAX_TOP_K, MOST_GROUPS);
        let groups = groups.min(rows.width);
        let row_bytes = [groups, rows.width.min(MAX_TOP_K)].map(|entrants| 8 * entrants);
        let outputs = (self.capacity.step.outputs.min(MOST_OUTPUTS))
            .min(self.target.binding_bytes / row_bytes[0]);
        let leaders = self
            .buffers
            .at_least(Scratch::Leaders, outputs * row_bytes[0]);
        let buffer = self.buffers.at_least(Scratch::Best, outputs * row_bytes[1]);
        let kernel = |name| {
            let mut kernel = Kernel::new(name, MAX_TOP_K);
            (kernel.source.int("WIDTH", rows.width))
                .int("GROUPS", groups)
                .code(kernel.io.reader("score", rows))
                .include(kiln_shaders::ENTRANTS);
            kernel
        };

        let mut first = kernel("best-groups");
        (first.source)
            .code(first.io.storer("store_leader", leaders, "vec2u"))
            .include(kiln_shaders::BEST_GROUPS);
        self.dispatch(first, move |step| {
            Launch::light(step.top_k.min(1) * (step.bounds.outputs * groups).div_ceil(MAX_TOP_K))
        });

        let mut second = kernel("best");
        (second.source)
            .code(second.io.loader("leader", leaders, "vec2u"))
            .code(second.io.storer("store_best", buffer, "vec2u"))
            .include(kiln_shaders::BEST);
        self.dispatch(second, |step| {
            Launch::light(step.top_k.min(1) * step.bounds.outputs)
        });
        TopK { buffer, outputs }
    }
}
