//! Lowers the lookup of hashed n-grams: a kernel that hashes, and then an ordinary lookup.

use kiln_base::Result;
use kiln_ir::{Dim, NgramLookup, Rows, Value};

use super::Lowering;
use super::buffers::ScratchKind;
use super::epilogue::{Destination, KernelEpilogue};
use super::kernel::{KernelBuilder, View};
use crate::blueprint::Launch;
use crate::schedule::THREADS;

impl Lowering<'_> {
    pub(super) fn ngram_lookup(&mut self, op: &NgramLookup, result: Value) -> Result<()> {
        let (hash, heads) = (&op.hash, op.hash.sizes.len());
        // Each head of a token is a row of the lookup.
        let shape = Rows {
            count: Dim {
                factor: heads,
                ..Dim::TOKENS
            },
            width: self.graph[op.table].width(),
            ..self.shape(result)
        };
        let rows = self.scratch(ScratchKind::Candidates, Rows { width: 1, ..shape });
        let multipliers = hash
            .multipliers
            .iter()
            .map(|&it| (it as u32 as usize, (it >> 32) as usize));
        let ranges = hash.offsets.iter().copied().zip(hash.sizes.iter().copied());

        let mut kernel = KernelBuilder::new("ngram-hash", THREADS);
        self.slots(&mut kernel, op.slot, heads * hash.history(), "u32");
        (kernel
            .source
            .int("HEADS", heads)
            .int("HISTORY", hash.history()))
        .int("BOUNDARY", hash.boundary)
        .int("MEDIA", hash.media)
        .code(pairs("MULTIPLIERS", multipliers))
        .code(pairs("RANGES", ranges))
        .code(kernel.io.index_reader("token", self.view(op.tokens)))
        .code(kernel.io.reader("is_token", self.view(op.is_token)))
        .code(kernel.io.storer("store_row", rows.buffer, "u32"))
        .include(kiln_shaders::NGRAM);
        self.dispatch(kernel, move |step| {
            Launch::light((step.sequences.len() * heads).div_ceil(THREADS))
        });
        let out = View::dense(self.view(result).buffer, shape.width);
        self.look_up(
            op.table,
            rows,
            &KernelEpilogue::plain(shape, Destination::Rows(out)),
        )
    }
}

/// Generates a constant array of `vec2u`.
fn pairs(name: &str, items: impl Iterator<Item = (usize, usize)>) -> String {
    let items: String = items
        .map(|(x, y)| format!("    vec2u({x}u, {y}u),\n"))
        .collect();
    format!("const {name} = array(\n{items});")
}
