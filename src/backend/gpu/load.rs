//! Makes a blueprint real: every buffer, pipeline and bind group that a step will need.

use kiln_ir::{Step, Value};
use wgpu::BufferUsages;

use super::Adapter;
use super::blueprint::{self, Blueprint, BufferId, Contents};
use super::device::Device;
use super::lower::{self, Choice};
use super::mail::Mail;
use super::records::{RecordWriter, UNIFORM_BYTES};
use super::run::{Gpu, Home};
use super::schedule::SUBMISSION_WORK;
use super::script::{Dispatch, Repertoire};
use super::state::States;
use super::upload::Uploader;
use crate::backend::segment::Segment;
use crate::backend::{Capacity, Counters, Footprint, Program, Weights};
use crate::error::Result;
use crate::progress::{Progress, Silent};

/// What a GPU is loaded for, besides running its share of a program.
#[derive(Clone, Copy)]
pub struct Duty<'a> {
    /// For each node, whether its weights live on the host. Empty if none do.
    pub guests: &'a [bool],
    /// Those that it will be asked to run, for the values that have to cross.
    pub segments: &'a [Segment],
    pub has_every_candidate: bool,
    pub progress: &'a dyn Progress,
}

impl Default for Duty<'_> {
    fn default() -> Self {
        Self {
            guests: &[],
            segments: &[],
            has_every_candidate: false,
            progress: &Silent,
        }
    }
}

impl Adapter {
    fn blueprint(&self, program: &Program, capacity: &Capacity, duty: Duty) -> Result<Blueprint> {
        let mut schedules = self
            .memo
            .as_ref()
            .map(|memo| memo.schedules())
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
            choice: match duty.has_every_candidate {
                true => Choice::Every,
                false => Choice::Tuned(&schedules),
            },
            guests: duty.guests,
        };
        lower::lower(program, capacity, options)
    }

    /// What loading would allocate on the device.
    pub fn footprint(
        &self,
        program: &Program,
        capacity: &Capacity,
        duty: Duty,
    ) -> Result<Footprint> {
        Ok(self.blueprint(program, capacity, duty)?.footprint())
    }
}

impl Gpu {
    pub fn load(
        adapter: &Adapter,
        program: &Program,
        weights: &Weights,
        capacity: &Capacity,
        duty: Duty,
    ) -> Result<Self> {
        let graph = &program.graph;
        let blueprint = adapter.blueprint(program, capacity, duty)?;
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
        let mail = Mail::new(&device, buffers, mailbox_bytes(program, &blueprint, duty))?;
        let planned = || mail.buffers.iter().zip(&blueprint.buffers);
        let states = planned().filter_map(|(buffer, planned)| match &planned.contents {
            Contents::State(state) => Some((buffer.clone(), state.clone())),
            _ => None,
        });
        let states = States::new(&device, states.collect())?;

        let task = format!("Loading onto {}", device.name);
        let pipelines = duty.progress.during(&task, footprint.weights as u64, || {
            let pipelines = device.pipelines(&blueprint.modules, adapter.memo.as_ref())?;
            let advance = |bytes| duty.progress.advance(bytes as u64);
            let mut uploader = Uploader::new(&device, weights, &advance);
            for (buffer, planned) in planned() {
                uploader.fill(buffer, &planned.contents, graph)?;
            }
            uploader.finish().map(|()| pipelines)
        })?;
        let homes = homes(program, &blueprint);
        let bind = |dispatch: blueprint::Dispatch| {
            let pipeline = &pipelines[dispatch.module];
            let bound = dispatch.buffers.iter().map(|id| &mail.buffers[id.0]);
            Dispatch {
                name: blueprint.modules[dispatch.module].name.clone(),
                node: dispatch.node,
                candidate: dispatch.candidate,
                pipeline: pipeline.raw.clone(),
                bindings: device.bind_group(pipeline, &mail.buffers[BufferId::INPUTS.0], bound),
                grid: dispatch.grid,
            }
        };
        let repertoire = Repertoire {
            dispatches: blueprint.dispatches.into_iter().map(bind).collect(),
            chosen: vec![0; blueprint.sites.len()],
            grid_width: adapter.limits.max_compute_workgroups_per_dimension as usize,
        };
        let guests = blueprint.buffers.into_iter().enumerate();
        let guests = guests.flat_map(|(index, buffer)| match buffer.contents {
            Contents::Guests(guests) => guests.into_iter().map(|g| (BufferId(index), g)).collect(),
            _ => Vec::new(),
        });
        let capacity = Capacity {
            step: bounds,
            ..capacity.clone()
        };
        let mut gpu = Self {
            adapter: adapter.clone(),
            device,
            repertoire,
            mail,
            states,
            records: RecordWriter::new(graph, weights, capacity),
            weights: weights.clone(),
            guests: guests.collect(),
            homes,
            result: graph.result(),
            best: blueprint.best,
            sites: blueprint.sites,
            split_rows: blueprint.split_rows,
            submission_work: SUBMISSION_WORK,
            footprint,
            current: Default::default(),
            prepared: None,
            stopwatch: None,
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
fn mailbox_bytes(program: &Program, blueprint: &Blueprint, duty: Duty) -> [usize; 2] {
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
    let imports = duty.segments.iter().map(|segment| bytes(&segment.imports));
    let exports = duty.segments.iter().map(|segment| bytes(&segment.exports));
    [
        size(BufferId::INPUTS) + imports.max().unwrap_or(0),
        UNIFORM_BYTES as usize + exports.chain(result).max().unwrap_or(0),
    ]
}
