//! What runs a compiled graph: the CPU, or a GPU.

pub mod cpu;
pub mod gpu;
mod inputs;
#[cfg(test)]
mod tests;
mod weights;

use kiln_ir::{Allocation, Bounds, Graph, Step};

pub use weights::{Tensors, Weights};

use crate::error::Result;

/// A verified graph, with its buffers assigned.
#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    pub graph: Graph,
    pub allocation: Allocation,
}

impl Program {
    pub fn new(graph: Graph) -> Self {
        let allocation = Allocation::new(&graph);
        Self { graph, allocation }
    }
}

/// The sizes that bind when a program is loaded.
#[derive(Clone, Debug)]
pub struct Capacity {
    /// The largest step.
    pub step: Bounds,
    /// The most sequences in a step, and the number of slots in each recurrent state.
    pub sequences: usize,
    /// The longest sequence.
    pub context: usize,
    /// The number of pages in each of [`Graph::cache_groups`].
    pub pages: Vec<usize>,
}

pub trait Backend: Send {
    /// The largest step that it takes: what was asked for, or less if the device has to.
    fn bounds(&self) -> Bounds;

    /// Runs a step that is within the capacity, and returns the result's row for each output.
    fn run(&mut self, step: &Step) -> Result<&[f32]>;

    fn counters(&self) -> Option<Counters> {
        None
    }
}

/// What a GPU backend has done since it was loaded, counted as it happened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub dispatches: u64,
    pub submits: u64,
    pub readback_bytes: u64,
    pub weight_bytes: u64,
}
