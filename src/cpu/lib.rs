//! The CPU backend: one kernel for each node, run in turn by a pool of threads.
//!
//! A token's result is bit-identical whatever else is in the step, however the prompt was cut into
//! steps, and with any number of threads: every kernel adds its terms in one fixed order.
//!
//! This crate is a part of `kiln-llm`, which pins its exact version. It is not an API of its own.

mod cache;
mod kernels;
mod memory;
mod options;
mod packed;
mod pages;
mod peak;
mod pool;
mod simd;
mod state;

mod tier;
mod values;
mod watch;

use std::ops::Range;
use std::time::Instant;

use kiln_backend::{Backend, Capacity, Peak, Place, Program, Timing, Weights};
use kiln_base::{Cause, Result};
use kiln_ir::{Bounds, Step, Value};

use kernels::{Context, Kernel, Loader, ProgramMemory};
use packed::Packed;
use simd::Simd;
use state::State;
use values::Values;

pub use memory::Scratch;
pub use options::CpuOptions;
pub use pool::Pool;
pub use tier::InstructionSet;
pub use watch::Watcher;

pub struct Cpu {
    options: CpuOptions,
    stages: Vec<Stage>,
    model: ProgramMemory,
    pool: Pool,
    /// What a kernel's threads share between its phases.
    staging: Scratch,
    /// For each token of the step, the index of its sequence.
    owners: Vec<usize>,
    bounds: Bounds,
    result: Value,
    /// Of the last step.
    outputs: usize,
    /// When profiling began, and what has run since it was last asked for.
    profile: Option<(Instant, Vec<Timing>)>,
}

struct Stage {
    node: usize,
    name: String,
    kernel: Box<dyn Kernel>,
}

impl Cpu {
    pub fn load(
        options: CpuOptions,
        program: &Program,
        weights: &Weights,
        capacity: &Capacity,
    ) -> Result<Self> {
        (options.tier.load)(options, program, weights, capacity)
    }

    fn load_for<S: Simd>(
        s: S,
        options: CpuOptions,
        program: &Program,
        weights: &Weights,
        capacity: &Capacity,
    ) -> Result<Self> {
        let mut pool = Pool::new(options.threads.max(options.batch_threads))?;
        let (graph, packing) = (
            &program.graph,
            (options.tier.strip_rows(), options.may_copy),
        );
        let mut model = ProgramMemory {
            values: Values::new(program, weights, capacity)?,
            packed: Packed::new(program, weights, packing, &mut pool),
            state: State::new(program, capacity),
        };
        let mut loader = Loader {
            graph,
            model: &mut model,
        };
        let mut stages = Vec::new();
        for (index, node) in program.nodes().filter(|(_, node)| !node.op.is_leaf()) {
            stages.push(Stage {
                node: index,
                name: kernels::name(graph, node),
                kernel: loader.kernel(s, node)?,
            });
        }
        let needs = stages
            .iter()
            .map(|it| it.kernel.staging_bytes(capacity.step));
        let staging = Scratch::with_room(needs.fold(0, usize::max))?;
        Ok(Self {
            options,
            stages,
            model,
            pool,
            staging,
            owners: Vec::new(),
            bounds: capacity.step,
            result: graph.result(),
            outputs: 0,
            profile: None,
        })
    }

    /// Readies the state and the inputs of a step, whose nodes can then be run.
    pub fn start(&mut self, step: &Step) -> Result<()> {
        self.model.state.reserve(step)?;
        self.model.values.fill_inputs(step);
        self.owners.clear();
        for (index, sequence) in step.sequences.iter().enumerate() {
            self.owners.resize(sequence.rows.end, index);
        }
        self.outputs = step.outputs.len();
        self.pool.limit(match step.tokens.len() {
            1 => self.options.threads,
            _ => self.options.batch_threads,
        });
        Ok(())
    }

    /// Runs those of `nodes` that are in this backend's share.
    pub fn run_nodes(&mut self, step: &Step, nodes: Range<usize>) {
        let cx = Context {
            values: &self.model.values,
            state: &self.model.state,
            packed: &self.model.packed,
            step,
            owners: &self.owners,
        };
        let first = self.stages.partition_point(|s| s.node < nodes.start);
        for stage in (self.stages[first..].iter_mut()).take_while(|s| s.node < nodes.end) {
            let started = self.profile.is_some().then(Instant::now);
            stage.kernel.run(&cx, &mut self.pool, &mut self.staging);
            if let Some(((began, timings), started)) = self.profile.as_mut().zip(started) {
                let (duration, work) = (started.elapsed(), stage.kernel.work(&cx));
                timings.push(Timing {
                    kernel: stage.name.clone(),
                    device: 0,
                    start: started - *began,
                    duration,
                    bytes: work.bytes as u64,
                    multiply_adds: work.multiply_adds as u64,
                });
            }
        }
    }

    /// The bytes that are reserved for what the threads of a kernel share between its phases.
    pub fn staging_bytes(&self) -> usize {
        self.staging.room()
    }

    /// A weight as it has repacked it, if it has. A GPU streams from these.
    pub fn strips(&self, weight: Value) -> Option<kiln_backend::Strips<'_>> {
        self.model.packed.strips(weight)
    }

    /// The whole buffer that starts with a value's rows.
    pub fn get(&self, value: Value) -> &[u32] {
        self.model.values.all(value)
    }

    pub fn get_mut(&mut self, value: Value) -> &mut [u32] {
        self.model.values.buffer_mut(value)
    }
}

impl Backend for Cpu {
    fn bounds(&self) -> Bounds {
        self.bounds
    }

    fn run(&mut self, step: &Step) -> Result<&[f32]> {
        self.start(step)?;
        self.run_nodes(step, 0..usize::MAX);
        self.rows()
    }

    fn rows(&mut self) -> Result<&[f32]> {
        let len = self.outputs * self.model.values.width(self.result);
        Ok(bytemuck::cast_slice(&self.get(self.result)[..len]))
    }

    fn save(&mut self, place: Place, out: &mut Vec<u8>) -> Result<()> {
        let (pages, index) = self.model.state.find(place);
        pages.save(index, out)
    }

    fn restore(&mut self, place: Place, bytes: &mut &[u8]) -> Result<()> {
        let (pages, index) = self.model.state.find(place);
        pages.restore(index, bytes)
    }

    fn copy(&mut self, from: Place, to: Place) -> Result<()> {
        let (_, to) = self.model.state.find(to);
        let (pages, from) = self.model.state.find(from);
        pages.copy(from, to)
    }

    fn state_layout(&self) -> String {
        self.model.state.layout_name(self.options.tier.lanes)
    }

    fn warning(&self) -> Option<Cause> {
        (self.options.may_copy && self.model.packed.is_repacking())
            .then_some(Cause::WeightsNotResident)
    }

    fn start_profile(&mut self) -> Result<Vec<Peak>> {
        let (bytes, multiply_adds) = (self.options.tier.measure)(&mut self.pool)?;
        self.profile = Some((Instant::now(), Vec::new()));
        Ok(vec![Peak {
            device: self.options.to_string(),
            bytes,
            multiply_adds,
        }])
    }

    fn take_timings(&mut self) -> Vec<Timing> {
        let timings = self.profile.as_mut().map(|(_, timings)| timings);
        timings.map(std::mem::take).unwrap_or_default()
    }
}
