//! The memory that a program needs.

use kiln_ir::{Bounds, Op, PAGE, Window};

use crate::backend::Program;
use crate::quant::Format;

/// In bytes, for one sequence.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Footprint {
    pub weights: usize,
    /// The caches when they are full, and the recurrent state.
    pub cache: usize,
    pub activations: usize,
}

impl Footprint {
    pub fn new(program: &Program, step: Bounds, context: usize) -> Self {
        let Program {
            graph, allocation, ..
        } = program;
        let mut total = Self::default();
        let add = |total: &mut usize, bytes: usize| *total = total.saturating_add(bytes);
        for node in graph.nodes() {
            match &node.op {
                Op::Weight(op) => {
                    let format = Format::from_name(&op.format);
                    add(
                        &mut total.weights,
                        format.map_or(0, |f| f.bytes(op.stack * op.rows * op.cols)),
                    );
                }
                Op::Param(op) => add(&mut total.weights, 4 * op.width),
                Op::Slot(op) => add(&mut total.cache, 4 * op.width),
                Op::Cache(op) => {
                    let positions = PAGE * Self::pages(op.window, step, context);
                    add(&mut total.cache, 2 * op.heads * op.dim * positions);
                }
                _ => {}
            }
        }
        for size in allocation.sizes(graph, step) {
            add(&mut total.activations, size.saturating_mul(4));
        }
        total
    }

    /// The most pages of a cache group that one sequence holds at a time.
    pub fn pages(window: Window, step: Bounds, context: usize) -> usize {
        let all = context.div_ceil(PAGE);
        match window {
            Window::All => all,
            // The window of a step's first token may start anywhere in a page.
            Window::Sliding(size) | Window::Chunked(size) => {
                all.min((size + step.tokens).div_ceil(PAGE) + 1)
            }
        }
    }

    pub fn total(&self) -> usize {
        self.weights
            .saturating_add(self.cache)
            .saturating_add(self.activations)
    }
}
