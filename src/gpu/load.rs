//! Makes a blueprint real: every buffer, pipeline and bind group that a step will need.

use kiln_backend::{Capacity, Counters, Footprint, Program, Segment, Weights};
use kiln_base::Result;
use kiln_base::progress::{Progress, Silent};
use kiln_ir::{Step, Value};
use wgpu::BufferUsages;

use super::Adapter;
use super::blueprint::{self, Blueprint, BufferId, Contents};
use super::commands::{Dispatch, DispatchTable};
use super::device::Device;
use super::lower::{self, Choice};
use super::records::{RecordWriter, UNIFORM_BYTES};
use super::run::{Gpu, Home};
use super::schedule::SUBMISSION_WORK;
use super::staging::StagingBuffers;
use super::state::States;
use super::upload::Uploader;

/// What a GPU is loaded for, besides running its share of a program.
#[derive(Clone, Copy)]
pub struct GpuLoadOptions<'a> {
    /// For each node, whether its weights live on the host. Empty if none do.
    pub streamed: &'a [bool],
    /// Those that it will be asked to run, for the values that have to cross.
    pub segments: &'a [Segment],
    pub has_every_candidate: bool,
    pub progress: &'a dyn Progress,
}

impl Default for GpuLoadOptions<'_> {
    fn default() -> Self {
        Self {
            streamed: &[],
            segments: &[],
            has_every_candidate: false,
            progress: &Silent,
        }
    }
}

impl Adapter {
    fn blueprint(
        &self,
        program: &Program,
        capacity: &Capacity,
        options: GpuLoadOptions,
    ) -> Result<Blueprint> {
        let mut schedules = self
            .cache
            .as_ref()
            .map(|cache| cache.schedules())
            .unwrap_or_default();
        if let Some(tuning) = program
            .tuning
            .as_ref()
            .filter(|tuning| tuning.adapter == self.key())
        {
            schedules.extend(tuning.schedules.clone());
        }
        let options = lower::Options {
            target: &self.target(),
            choice: match options.has_every_candidate {
                true => Choice::Every,
                false => Choice::Tuned(&schedules),
            },
            streamed: options.streamed,
        };
        lower::lower(program, capacity, options)
    }

    /// What loading would allocate on the device.
    pub fn footprint(
        &self,
        program: &Program,
        capacity: &Capacity,
        options: GpuLoadOptions,
    ) -> Result<Footprint> {
        Ok(self.blueprint(program, capacity, options)?.footprint())
    }
}

impl Gpu {
    pub fn load(
        adapter: &Adapter,
        program: &Program,
        weights: &Weights,
        capacity: &Capacity,
        options: GpuLoadOptions,
    ) -> Result<Self> {
        let graph = &program.graph;
        let blueprint = adapter.blueprint(program, capacity, options)?;
        let (bounds, footprint) = (blueprint.bounds, blueprint.footprint());
        let device = Device::open(adapter, footprint.to_string())?;
        let watch = device.watch();

        // Everything is allocated before anything is uploaded, so too little memory shows at once.
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let buffers = blueprint.buffers.iter().enumerate().map(|(index, buffer)| {
            let mut usage = usage;
            usage.set(BufferUsages::UNIFORM, BufferId(index) == BufferId::INPUTS);
            device.buffer(buffer.size.at(bounds), usage)
        });
        let buffers = buffers.collect::<Result<Vec<_>>>()?;
        let staging = StagingBuffers::new(
            &device,
            buffers,
            staging_bytes(program, &blueprint, options),
        )?;
        let planned = || staging.buffers.iter().zip(&blueprint.buffers);
        let states = planned().filter_map(|(buffer, planned)| match &planned.contents {
            Contents::State(state) => Some((buffer.clone(), state.clone())),
            _ => None,
        });
        let states = States::new(&device, states.collect())?;

        let task = format!("Loading onto {}", device.name);
        let pipelines = options
            .progress
            .during(&task, footprint.weights as u64, || {
                let pipelines = device.pipelines(&blueprint.modules, adapter.cache.as_ref())?;
                let advance = |bytes| options.progress.advance(bytes as u64);
                let mut uploader = Uploader::new(&device, weights, &advance);
                for (buffer, planned) in planned() {
                    uploader.fill(buffer, &planned.contents, graph)?;
                }
                uploader.finish().map(|()| pipelines)
            })?;
        let homes = homes(program, &blueprint);
        let bind = |dispatch: blueprint::Dispatch| {
            let pipeline = &pipelines[dispatch.module];
            let bound = dispatch.buffers.iter().map(|id| &staging.buffers[id.0]);
            Dispatch {
                name: blueprint.modules[dispatch.module].name.clone(),
                node: dispatch.node,
                candidate: dispatch.candidate,
                pipeline: pipeline.raw.clone(),
                bindings: device.bind_group(pipeline, &staging.buffers[BufferId::INPUTS.0], bound),
                grid: dispatch.grid,
            }
        };
        let table = DispatchTable {
            dispatches: blueprint.dispatches.into_iter().map(bind).collect(),
            chosen: vec![0; blueprint.tuning_keys.len()],
            grid_width: adapter.limits.max_compute_workgroups_per_dimension as usize,
        };
        let streamed = blueprint.buffers.into_iter().enumerate();
        let streamed = streamed.flat_map(|(index, buffer)| match buffer.contents {
            Contents::Streamed(streamed) => {
                streamed.into_iter().map(|g| (BufferId(index), g)).collect()
            }
            _ => Vec::new(),
        });
        let capacity = Capacity {
            step: bounds,
            ..capacity.clone()
        };
        let mut gpu = Self {
            adapter: adapter.clone(),
            device,
            table,
            staging,
            states,
            records: RecordWriter::new(graph, weights, capacity),
            weights: weights.clone(),
            streamed: streamed.collect(),
            homes,
            result: graph.result(),
            best: blueprint.best,
            tuning_keys: blueprint.tuning_keys,
            split_rows: blueprint.split_rows,
            submission_work: SUBMISSION_WORK,
            footprint,
            current: Default::default(),
            prepared: None,
            timer: None,
            received: Vec::new(),
            serial: 0,
            counters: Counters::default(),
        };
        drop(watch);
        gpu.warm_up()?;
        gpu.device.is_loading = false;
        Ok(gpu)
    }

    /// Runs a token, so that the first request does not pay for zeroing buffers, for making them
    /// resident, or for a driver that compiles late. Nothing trusts what it leaves in the state.
    fn warm_up(&mut self) -> Result<()> {
        let step = Step::first(vec![0], 1, self.records.capacity().pages.len());
        self.start(&step, None)?;
        self.visit(0..usize::MAX, &[], &[])?;
        self.counters = Counters {
            weight_bytes: self.footprint.weights as u64,
            ..Counters::default()
        };
        Ok(())
    }
}

/// For each value, where it is on the device, if it is rows that are ever there.
fn homes(program: &Program, blueprint: &Blueprint) -> Vec<Option<Home>> {
    let values = program.graph.nodes().iter().flat_map(|node| &node.results);
    let buffers = blueprint.buffers.iter().enumerate();
    let allocated: Vec<_> = (buffers.filter_map(|(id, buffer)| match buffer.contents {
        Contents::Values(index) => Some((index, BufferId(id))),
        _ => None,
    }))
    .collect();
    let home = |&value: &Value| {
        let index = program.allocation.buffer(value)?;
        Some(Home {
            buffer: allocated.iter().find(|(other, _)| *other == index)?.1,
            rows: program.graph[value].rows()?,
        })
    };
    values.map(home).collect()
}

/// The most that a visit sends, and the most that it fetches.
fn staging_bytes(program: &Program, blueprint: &Blueprint, options: GpuLoadOptions) -> [usize; 2] {
    let bytes = |values: &[Value]| {
        let rows = values
            .iter()
            .filter_map(|&value| program.graph[value].rows());
        4 * rows
            .map(|rows| rows.elements(blueprint.bounds))
            .sum::<usize>()
    };
    let size = |id: BufferId| blueprint.buffers[id.0].size.at(blueprint.bounds);
    let result =
        (blueprint.best).map(|best| size(best.buffer).max(bytes(&[program.graph.result()])));
    let imports = options
        .segments
        .iter()
        .map(|segment| bytes(&segment.imports));
    let exports = options
        .segments
        .iter()
        .map(|segment| bytes(&segment.exports));
    [
        size(BufferId::INPUTS) + imports.max().unwrap_or(0),
        UNIFORM_BYTES as usize + exports.chain(result).max().unwrap_or(0),
    ]
}
