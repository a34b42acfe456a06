//! A program on a device: loads a blueprint, and runs steps without making anything new.

use kiln_ir::{Bounds, Step};
use wgpu::{BufferUsages, MapMode};

use super::blueprint::{BufferId, Extent, Grid};
use super::device::{Device, Pipeline};
use super::records::{RecordWriter, SERIAL, UNIFORM_BYTES};
use super::schedule::{MOST_GEMV_TOKENS, SUBMISSION_WORK};
use super::upload::Uploader;
use super::{Adapter, lower, parallel};
use crate::backend::{Backend, Capacity, Counters, Program, Weights};
use crate::error::Result;

pub struct Gpu {
    pub(super) device: Device,
    dispatches: Vec<Dispatch>,
    records: RecordWriter,
    /// Mapped between steps, and copied to `inputs` at the start of each.
    outbox: wgpu::Buffer,
    inputs: wgpu::Buffer,
    result: wgpu::Buffer,
    /// The result's rows, then the step's serial number.
    inbox: wgpu::Buffer,
    rows: Vec<f32>,
    width: usize,
    split_rows: usize,
    grid_width: usize,
    pub(super) submission_work: usize,
    serial: u32,
    counters: Counters,
}

struct Dispatch {
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
    grid: Grid,
}

impl Gpu {
    pub fn load(
        adapter: &Adapter,
        program: &Program,
        weights: &Weights,
        capacity: &Capacity,
    ) -> Result<Self> {
        let graph = &program.graph;
        let blueprint = lower::lower(program, capacity, &adapter.target())?;
        let (bounds, memory) = (blueprint.bounds, blueprint.memory());
        let device = Device::open(adapter, memory.to_string())?;

        // Everything is allocated before anything is uploaded, so too little memory shows at once.
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let buffers = blueprint.buffers.iter().enumerate().map(|(index, buffer)| {
            let mut usage = usage;
            usage.set(BufferUsages::UNIFORM, BufferId(index) == BufferId::INPUTS);
            device.buffer(buffer.size.at(bounds), usage)
        });
        let buffers = buffers.collect::<Result<Vec<_>>>()?;
        let (inputs, width) = (
            buffers[BufferId::INPUTS.0].clone(),
            graph[graph.result()].width(),
        );
        let outbox = device.buffer(
            inputs.size() as usize,
            BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC,
        )?;
        let inbox_bytes = 4 * (bounds.outputs * width + 1);
        let inbox = device.buffer(inbox_bytes, BufferUsages::MAP_READ | BufferUsages::COPY_DST)?;

        let pipelines = parallel::map(blueprint.modules.iter(), |module| device.pipeline(module));
        device.check()?;
        let bind = |dispatch: super::blueprint::Dispatch| {
            let pipeline = &pipelines[dispatch.module];
            let bound = dispatch.buffers.iter().map(|id| &buffers[id.0]);
            Dispatch {
                pipeline: pipeline.raw.clone(),
                bindings: bind_group(&device, pipeline, &inputs, bound),
                grid: dispatch.grid,
            }
        };
        let dispatches = blueprint.dispatches.into_iter().map(bind).collect();

        let mut uploader = Uploader::new(&device, graph, weights);
        for (buffer, planned) in buffers.iter().zip(&blueprint.buffers) {
            uploader.fill(buffer, &planned.contents)?;
        }
        outbox.map_async(MapMode::Write, .., |_| {});
        uploader.finish()?;

        let capacity = Capacity {
            step: bounds,
            ..capacity.clone()
        };
        Ok(Self {
            device,
            dispatches,
            records: RecordWriter::new(graph, weights, capacity),
            outbox,
            inputs,
            result: buffers[blueprint.result.0].clone(),
            inbox,
            rows: Vec::new(),
            width,
            split_rows: blueprint.split_rows,
            grid_width: adapter.limits.max_compute_workgroups_per_dimension as usize,
            submission_work: SUBMISSION_WORK,
            serial: 0,
            counters: Counters {
                weight_bytes: memory.weights as u64,
                ..Counters::default()
            },
        })
    }

    /// Starts a step's commands with the copy of its records.
    fn send(&mut self, step: &Step, extent: &Extent) -> Result<wgpu::CommandEncoder> {
        let bytes: &[u8] =
            bytemuck::cast_slice(self.records.write(step, extent.splits, self.serial));
        let len = bytes.len() as u64;
        (self.outbox.get_mapped_range_mut(..len))
            .map_err(|error| self.device.lose(&error.to_string()))?
            .copy_from_slice(bytes);
        self.outbox.unmap();
        let mut encoder = self.device.raw.create_command_encoder(&Default::default());
        encoder.copy_buffer_to_buffer(&self.outbox, 0, &self.inputs, 0, len);
        Ok(encoder)
    }

    /// Records dispatches from `first` on, up to `budget` of work. Returns the first one left out.
    fn record(
        &mut self,
        encoder: &mut wgpu::CommandEncoder,
        extent: &Extent,
        first: usize,
        budget: usize,
    ) -> Option<usize> {
        let mut pass = encoder.begin_compute_pass(&Default::default());
        let mut work = 0usize;
        for (index, dispatch) in self.dispatches.iter().enumerate().skip(first) {
            let launch = (dispatch.grid)(extent);
            if launch.workgroups == 0 {
                continue;
            }
            if work > 0 && work.saturating_add(launch.work) > budget {
                return Some(index);
            }
            work = work.saturating_add(launch.work);
            let height = launch.workgroups.div_ceil(self.grid_width);
            pass.set_pipeline(&dispatch.pipeline);
            pass.set_bind_group(0, &dispatch.bindings, &[]);
            pass.dispatch_workgroups(launch.workgroups.div_ceil(height) as u32, height as u32, 1);
            self.counters.dispatches += 1;
        }
        None
    }

    fn submit(&mut self, encoder: wgpu::CommandEncoder) -> Result<()> {
        self.device.queue.submit([encoder.finish()]);
        self.counters.submits += 1;
        self.device.check()
    }

    /// Ends a step's commands with the copy of its result, and waits for that.
    fn receive(&mut self, mut encoder: wgpu::CommandEncoder, outputs: usize) -> Result<()> {
        let len = 4 * (outputs * self.width) as u64;
        encoder.copy_buffer_to_buffer(&self.result, 0, &self.inbox, 0, len);
        // A driver may drop a submission that timed out without a word, which would leave the last
        // step's result in the inbox. The serial number would then be the last step's too.
        encoder.copy_buffer_to_buffer(&self.inputs, 4 * SERIAL as u64, &self.inbox, len, 4);
        self.submit(encoder)?;
        // A mapping that fails shows when its range is asked for.
        self.inbox.map_async(MapMode::Read, ..len + 4, |_| {});
        self.outbox.map_async(MapMode::Write, .., |_| {});
        self.device.wait()?;

        let view = self.inbox.get_mapped_range(..len + 4);
        let view = view.map_err(|error| self.device.lose(&error.to_string()))?;
        let (rows, serial) = view.split_at(len as usize);
        if serial != self.serial.to_le_bytes() {
            return Err(self.device.lose("it did not finish a step"));
        }
        self.rows.clear();
        self.rows.extend_from_slice(bytemuck::cast_slice(rows));
        self.counters.readback_bytes += len + 4;
        drop(view);
        self.inbox.unmap();
        Ok(())
    }
}

impl Backend for Gpu {
    fn bounds(&self) -> Bounds {
        self.records.capacity().step
    }

    fn run(&mut self, step: &Step) -> Result<&[f32]> {
        self.device.check()?;
        self.records.check(step)?;
        self.serial = self.serial.wrapping_add(1);
        let extent = Extent::new(step, self.split_rows);
        let is_prefill = step.tokens.len() > MOST_GEMV_TOKENS;
        let budget = if is_prefill {
            self.submission_work
        } else {
            usize::MAX
        };

        let mut encoder = self.send(step, &extent)?;
        let mut first = 0;
        while let Some(next) = self.record(&mut encoder, &extent, first, budget) {
            self.submit(encoder)?;
            encoder = self.device.raw.create_command_encoder(&Default::default());
            first = next;
        }
        self.receive(encoder, step.outputs.len())?;
        Ok(&self.rows)
    }

    fn counters(&self) -> Option<Counters> {
        Some(self.counters)
    }
}

fn bind_group<'a>(
    device: &Device,
    pipeline: &Pipeline,
    inputs: &'a wgpu::Buffer,
    storage: impl Iterator<Item = &'a wgpu::Buffer>,
) -> wgpu::BindGroup {
    let header = wgpu::BindingResource::Buffer(wgpu::BufferBinding {
        buffer: inputs,
        offset: 0,
        size: wgpu::BufferSize::new(UNIFORM_BYTES),
    });
    let resources = std::iter::once(header).chain(storage.map(wgpu::Buffer::as_entire_binding));
    let entry = |(binding, resource)| wgpu::BindGroupEntry { binding, resource };
    device.raw.create_bind_group(&wgpu::BindGroupDescriptor {
        label: None,
        layout: &pipeline.layout,
        entries: &(0..).zip(resources).map(entry).collect::<Vec<_>>(),
    })
}
