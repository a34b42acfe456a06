//! The CPU backend: one kernel for each node, run in turn by a pool of threads.
//!
//! A token's result is bit-identical whatever else is in the step, however the prompt was cut into
//! steps, and with any number of threads: every kernel adds its terms in one fixed order.

mod cache;
mod kernels;
mod memory;
mod options;
mod packed;
mod pool;
mod simd;
#[cfg(test)]
mod tests;
mod tier;
mod values;
mod watch;

use kiln_ir::{Bounds, Step, Value};

pub use options::Options;
pub use watch::Watcher;

use super::{Backend, Capacity, Program, Weights};
use crate::error::Result;
use cache::Caches;
use kernels::{Context, Kernel, Loader, Model};
use memory::Scratch;
pub use memory::free_memory;
use packed::Packed;
use pool::Pool;
use simd::Simd;
pub use tier::Tier;
use values::Values;

pub struct Cpu {
    kernels: Vec<Box<dyn Kernel>>,
    model: Model,
    pool: Pool,
    /// What a kernel's threads share between its phases.
    staging: Scratch,
    /// For each token of the step, the index of its sequence.
    owners: Vec<usize>,
    bounds: Bounds,
    result: Value,
}

impl Cpu {
    pub fn load(
        Options { tier, threads }: Options,
        program: &Program,
        weights: &Weights,
        capacity: &Capacity,
    ) -> Result<Self> {
        (tier.load)(Pool::new(threads)?, program, weights, capacity)
    }

    fn load_for<S: Simd>(
        s: S,
        mut pool: Pool,
        program: &Program,
        weights: &Weights,
        capacity: &Capacity,
    ) -> Result<Self> {
        let graph = &program.graph;
        let model = Model {
            values: Values::new(program, weights, capacity)?,
            packed: Packed::new(graph, weights, kernels::strip_rows::<S>(), &mut pool)?,
            caches: Caches::new(graph),
            weights: weights.clone(),
        };
        let loader = Loader {
            graph,
            model: &model,
            capacity,
        };
        let nodes = graph.nodes().iter().filter(|node| !node.op.is_leaf());
        Ok(Self {
            kernels: nodes
                .map(|node| loader.kernel(s, node))
                .collect::<Result<_>>()?,
            model,
            pool,
            staging: Scratch::default(),
            owners: Vec::new(),
            bounds: capacity.step,
            result: graph.result(),
        })
    }
}

impl Backend for Cpu {
    fn bounds(&self) -> Bounds {
        self.bounds
    }

    fn run(&mut self, step: &Step) -> Result<&[f32]> {
        self.model.caches.reserve(step)?;
        self.model.values.fill_inputs(step);
        self.owners.clear();
        for (index, sequence) in step.sequences.iter().enumerate() {
            self.owners.resize(sequence.rows.end, index);
        }
        let context = Context {
            values: &self.model.values,
            caches: &self.model.caches,
            packed: &self.model.packed,
            weights: &self.model.weights,
            step,
            owners: &self.owners,
        };
        for kernel in &mut self.kernels {
            kernel.run(&context, &mut self.pool, &mut self.staging);
        }
        let len = step.outputs.len() * context.values.width(self.result);
        Ok(&self.model.values.all(self.result)[..len])
    }
}
