//! A program on several devices, which take turns. Values cross through the host.
//!
//! Every device keeps a value in the buffer of the same number, so the one allocation that is valid
//! for the whole graph is valid for each device, and for the copies in between.

use std::time::Instant;

use kiln_backend::{
    Backend, Capacity, Counters, DeviceId, Footprint, Peak, Place, Placement, Program, Scores,
    Segment, Timing, Weights,
};
use kiln_base::progress::Progress;
use kiln_base::{Cause, Result};
use kiln_cpu::{self as cpu, Cpu};
use kiln_gpu::{Adapter, Gpu, GpuLoadOptions};
use kiln_ir::{Bounds, Step, Value};

/// The devices that a [`Placement`] speaks of.
#[derive(Clone, Copy)]
pub struct Devices<'a> {
    pub cpu: cpu::CpuOptions,
    pub gpus: &'a [Adapter],
    pub progress: &'a dyn Progress,
}

pub struct Split {
    program: Program,
    cpu: Option<Cpu>,
    gpus: Vec<Option<Gpu>>,
    /// For short steps, and for long ones.
    routes: [Vec<Segment>; 2],
    long_step: usize,
    /// For each buffer of the allocation, the words that last left a device from it.
    crossing: Vec<Vec<u32>>,
    /// Who has the result of the last step.
    last: DeviceId,
}

pub trait Shares {
    fn share(&self, program: &Program, device: DeviceId) -> Option<Program>;
    fn footprint(
        &self,
        device: DeviceId,
        devices: Devices,
        program: &Program,
        capacity: &Capacity,
    ) -> Result<Footprint>;
}
impl Shares for Placement {
    /// What `device` loads, unless that is nothing.
    fn share(&self, program: &Program, device: DeviceId) -> Option<Program> {
        let share = program.share(|node| self.is_on(device, node));
        let is_empty = share.nodes().next().is_none();
        (!is_empty).then_some(share)
    }

    /// The bytes that it takes on `device`.
    fn footprint(
        &self,
        device: DeviceId,
        devices: Devices,
        program: &Program,
        capacity: &Capacity,
    ) -> Result<Footprint> {
        let options = GpuLoadOptions {
            streamed: &self.streamed,
            ..GpuLoadOptions::default()
        };
        match (self.share(program, device), device) {
            (None, _) => Ok(Footprint::default()),
            (Some(share), DeviceId::Cpu) => Ok(Footprint::at(&share, capacity)),
            (Some(share), DeviceId::Gpu(index)) => {
                devices.gpus[index].footprint(&share, capacity, options)
            }
        }
    }
}

impl Split {
    pub fn load(
        placement: &Placement,
        devices: Devices,
        program: &Program,
        weights: &Weights,
        capacity: &Capacity,
    ) -> Result<Self> {
        let routes = [false, true].map(|is_long| placement.segments(&program.graph, is_long));
        let load_gpu = |(index, adapter): (usize, &Adapter)| {
            let device = DeviceId::Gpu(index);
            let segments = routes.iter().flatten().filter(|s| s.device == device);
            let options = GpuLoadOptions {
                streamed: &placement.streamed,
                segments: &segments.cloned().collect::<Vec<_>>(),
                progress: devices.progress,
                ..GpuLoadOptions::default()
            };
            let load = |share| Gpu::load(adapter, &share, weights, capacity, options);
            placement.share(program, device).map(load).transpose()
        };
        let gpus = devices.gpus.iter().enumerate().map(load_gpu);
        let gpus = gpus.collect::<Result<_>>()?;
        let load_cpu = |share| Cpu::load(devices.cpu, &share, weights, capacity);
        let buffers = program.allocation.sizes(&program.graph, capacity.step);
        Ok(Self {
            program: program.clone(),
            cpu: (placement.share(program, DeviceId::Cpu).map(load_cpu)).transpose()?,
            gpus,
            last: routes[0].last().map_or(DeviceId::Cpu, |last| last.device),
            routes,
            long_step: placement.long_step,
            crossing: vec![Vec::new(); buffers.len()],
        })
    }

    fn parts(&self) -> impl Iterator<Item = &dyn Backend> {
        let gpus = self.gpus.iter().flatten().map(|gpu| gpu as &dyn Backend);
        gpus.chain(self.cpu.iter().map(|cpu| cpu as &dyn Backend))
    }

    fn parts_mut(&mut self) -> impl Iterator<Item = &mut dyn Backend> {
        let gpus = self.gpus.iter_mut().flatten();
        let cpu = self.cpu.iter_mut().map(|cpu| cpu as &mut dyn Backend);
        gpus.map(|gpu| gpu as &mut dyn Backend).chain(cpu)
    }

    fn run_route(&mut self, step: &Step, best: Option<usize>) -> Result<Scores<'_>> {
        const LOADED: &str = "a device that has a segment is loaded";
        (self.gpus.iter_mut().flatten()).try_for_each(|gpu| gpu.start(step, best))?;
        self.cpu.iter_mut().try_for_each(|cpu| cpu.start(step))?;
        let (program, crossing) = (&self.program, &mut self.crossing);
        let buffer = |value| program.allocation.buffer(value).expect("it is computed");
        let len = |value: Value| {
            program.graph[value]
                .rows()
                .map_or(0, |rows| rows.elements(step.bounds()))
        };

        let route = &self.routes[usize::from(step.tokens.len() >= self.long_step)];
        for (number, segment) in (1..).zip(route) {
            self.last = segment.device;
            let imports = segment.imports.iter();
            let imports = imports.map(|&value| (value, &crossing[buffer(value)][..]));
            let DeviceId::Gpu(index) = segment.device else {
                let cpu = self.cpu.as_mut().expect(LOADED);
                imports.for_each(|(value, words)| {
                    cpu.get_mut(value)[..words.len()].copy_from_slice(words)
                });
                cpu.run_nodes(step, segment.nodes.clone());
                for &value in &segment.exports {
                    cpu.get(value)[..len(value)].clone_into(&mut crossing[buffer(value)]);
                }
                continue;
            };
            let (imports, nodes) = (imports.collect::<Vec<_>>(), segment.nodes.clone());
            if segment.is_streamed {
                let chosen = segment.chosen.map(|value| &crossing[buffer(value)][..]);
                let cpu = self.cpu.as_ref().expect(LOADED);
                let packed = |weight: &_| cpu.strips(program.weight_of(nodes.start, weight)?);
                let gpu = self.gpus[index].as_mut().expect(LOADED);
                gpu.receive_guest(nodes.start, chosen, packed)?;
            }
            if number == route.len() {
                return self.gpus[index]
                    .as_mut()
                    .expect(LOADED)
                    .finish(nodes, &imports);
            }
            let gpu = self.gpus[index].as_mut().expect(LOADED);
            let mut words = gpu.visit(nodes, &imports, &segment.exports)?;
            for &value in &segment.exports {
                let own = words.split_off(..len(value)).expect("all were fetched");
                own.clone_into(&mut crossing[buffer(value)]);
            }
        }
        self.cpu.as_mut().expect(LOADED).rows().map(Scores::All)
    }
}

impl Backend for Split {
    fn bounds(&self) -> Bounds {
        let least = |a: Bounds, b: Bounds| Bounds {
            tokens: a.tokens.min(b.tokens),
            outputs: a.outputs.min(b.outputs),
        };
        let all = self.parts().map(Backend::bounds);
        all.reduce(least).expect("a graph has a kernel")
    }

    fn run(&mut self, step: &Step) -> Result<&[f32]> {
        self.run_route(step, None).map(Scores::all)
    }

    fn run_best(&mut self, step: &Step, count: usize) -> Result<Scores<'_>> {
        self.run_route(step, Some(count))
    }

    fn rows(&mut self) -> Result<&[f32]> {
        let last: Option<&mut dyn Backend> = match self.last {
            DeviceId::Cpu => self.cpu.as_mut().map(|cpu| cpu as _),
            DeviceId::Gpu(index) => self.gpus[index].as_mut().map(|gpu| gpu as _),
        };
        last.expect("it has run").rows()
    }

    fn save(&mut self, place: Place, out: &mut Vec<u8>) -> Result<()> {
        self.parts_mut().try_for_each(|part| part.save(place, out))
    }

    fn restore(&mut self, place: Place, bytes: &mut &[u8]) -> Result<()> {
        (self.parts_mut()).try_for_each(|part| part.restore(place, bytes))
    }

    fn copy(&mut self, from: Place, to: Place) -> Result<()> {
        self.parts_mut().try_for_each(|part| part.copy(from, to))
    }

    fn state_layout(&self) -> String {
        let nodes = self.program.graph.nodes();
        let mut hash = crc32fast::Hasher::new();
        for Segment {
            device,
            nodes: range,
            ..
        } in &self.routes[0]
        {
            let operands = nodes[range.clone()].iter().flat_map(|node| &node.operands);
            for state in operands.filter(|&&value| self.program.graph[value].is_state()) {
                hash.update(format!("{} {device:?};", state.index()).as_bytes());
            }
        }
        let parts: Vec<_> = self.parts().map(Backend::state_layout).collect();
        format!("split {:08x}: {}", hash.finalize(), parts.join(" + "))
    }

    fn warning(&self) -> Option<Cause> {
        self.cpu.as_ref()?.warning()
    }

    fn counters(&self) -> Option<Counters> {
        (self.parts().filter_map(Backend::counters)).reduce(|a, b| Counters {
            dispatches: a.dispatches + b.dispatches,
            submits: a.submits + b.submits,
            recorded_ahead: a.recorded_ahead + b.recorded_ahead,
            readback_bytes: a.readback_bytes + b.readback_bytes,
            streamed_bytes: a.streamed_bytes + b.streamed_bytes,
            weight_bytes: a.weight_bytes + b.weight_bytes,
        })
    }

    fn start_profile(&mut self) -> Result<Vec<Peak>> {
        let peaks = self.gpus.iter().flatten().map(Gpu::measure_peak);
        let mut peaks = peaks.collect::<Result<Vec<_>>>()?;
        if let Some(cpu) = &mut self.cpu {
            peaks.extend(cpu.start_profile()?);
        }
        // The CPU's clock has just begun.
        let began = Instant::now();
        (self.gpus.iter_mut().flatten()).try_for_each(|gpu| gpu.start_stopwatch(began))?;
        Ok(peaks)
    }

    fn take_timings(&mut self) -> Vec<Timing> {
        let timings = self.parts_mut().enumerate().flat_map(|(device, part)| {
            let own = part.take_timings().into_iter();
            own.map(move |timing| Timing { device, ..timing })
        });
        timings.collect()
    }
}
