//! A program on several backends, which take turns. Values cross through the host.
//!
//! Every stage keeps a value in the buffer of the same number, so the one allocation that is valid
//! for the whole graph is valid for each stage, and for the copies in between.

use std::time::Instant;

use kiln_base::{Cause, Error, Result};
use kiln_ir::Value;

use crate::backend::{Backend, Inbound};
use crate::outputs::{Outputs, Readback};
use crate::profile::{Counters, Peak, Timing};
use crate::program::Program;
use crate::segment::{DeviceId, Placement, Segment};
use crate::state::Place;
use crate::step::{CheckedStep, StepLimits};

pub struct Split {
    program: Program,
    limits: StepLimits,
    stages: Vec<(DeviceId, Box<dyn Backend>)>,
    /// The segments of a short step and of a long one, each with the index of its stage.
    routes: [Vec<(usize, Segment)>; 2],
    long_step: usize,
    /// For each buffer of the allocation, the words that a stage last exported from it.
    exported: Vec<Vec<u32>>,
    /// The step that was submitted last, and whether it is still to be waited for.
    step: Option<CheckedStep>,
    is_in_flight: bool,
}

impl Split {
    /// Each of `stages` has loaded its [`Placement::share`] of `program`. Saved state holds their
    /// parts in this order.
    ///
    /// # Panics
    /// If a device that has a share is not among the stages.
    pub fn new(
        program: &Program,
        placement: &Placement,
        stages: Vec<(DeviceId, Box<dyn Backend>)>,
    ) -> Self {
        let stage_of = |device| {
            let index = stages.iter().position(|(own, _)| *own == device);
            index.expect("every device with a share is a stage")
        };
        let route = |is_long| {
            let segments = placement.segments(&program.graph, is_long).into_iter();
            segments
                .map(|(device, segment)| (stage_of(device), segment))
                .collect()
        };
        let mut limits = stages[0].1.limits().clone();
        for (_, stage) in &stages {
            let (own, all) = (stage.limits().bounds, &mut limits.bounds);
            (all.tokens, all.outputs) = (all.tokens.min(own.tokens), all.outputs.min(own.outputs));
        }
        Self {
            program: program.clone(),
            routes: [false, true].map(route),
            long_step: placement.long_step,
            exported: vec![
                Vec::new();
                program
                    .allocation
                    .sizes(&program.graph, limits.bounds)
                    .len()
            ],
            limits,
            stages,
            step: None,
            is_in_flight: false,
        }
    }

    fn backends(&self) -> impl Iterator<Item = &dyn Backend> {
        self.stages.iter().map(|(_, stage)| &**stage)
    }

    fn backends_mut(&mut self) -> impl Iterator<Item = &mut Box<dyn Backend>> {
        self.stages.iter_mut().map(|(_, stage)| stage)
    }

    /// The index in `routes` of the step's route.
    fn route_of(&self, step: &CheckedStep) -> usize {
        usize::from(step.tokens.len() >= self.long_step)
    }

    /// Submits the segment of this number in the step's route.
    fn launch(&mut self, step: &CheckedStep, number: usize) -> Result<()> {
        let (own, segment) = &self.routes[self.route_of(step)][number];
        let words = |&value: &Value| &self.exported[buffer(&self.program, value)][..];
        let (mut stage, mut weights) = (None, None);
        for (index, (device, backend)) in self.stages.iter_mut().enumerate() {
            if index == *own {
                stage = Some(backend);
            } else if *device == DeviceId::Cpu {
                weights = Some(&**backend);
            }
        }
        let inbound = Inbound {
            imports: &segment.imports.iter().map(words).collect::<Vec<_>>(),
            experts: segment.experts.as_ref().map(words),
            weights,
        };
        (stage.expect("a route names only stages")).submit_segment(step, segment, inbound)
    }

    /// Waits for a segment that is not the last, and copies its exports and outputs to the host.
    fn collect(&mut self, stage: usize) -> Result<()> {
        let (stage, mut top_k_only) = (&mut self.stages[stage].1, None);
        let mut keep = |value, rows: &[f32]| {
            bytemuck::cast_slice::<f32, u32>(rows)
                .clone_into(&mut self.exported[buffer(&self.program, value)]);
        };
        for (value, readback) in stage.wait()?.0 {
            match readback {
                Readback::Rows(rows) => keep(value, rows),
                Readback::TopK(_) => top_k_only = Some(value),
            }
        }
        if let Some(value) = top_k_only {
            keep(value, stage.read(value)?);
        }
        Ok(())
    }
}

fn buffer(program: &Program, value: Value) -> usize {
    (program.allocation.buffer(value)).expect("only computed values cross")
}

impl Backend for Split {
    fn limits(&self) -> &StepLimits {
        &self.limits
    }

    /// Starts the first segment. The others need the host between them, so `wait` drives them.
    fn submit_segment(&mut self, step: &CheckedStep, segment: &Segment, _: Inbound) -> Result<()> {
        if *segment != Segment::WHOLE {
            return Err(Error::Input(
                "a split runs only whole steps; list its stages instead".into(),
            ));
        }
        self.limits.admit(step)?;
        self.wait()?;
        self.launch(step, 0)?;
        (self.step, self.is_in_flight) = (Some(step.clone()), true);
        Ok(())
    }

    fn wait(&mut self) -> Result<Outputs<'_>> {
        let is_in_flight = std::mem::take(&mut self.is_in_flight);
        let Some(step) = self.step.clone().filter(|_| is_in_flight) else {
            // With nothing in flight, a stage only reports a device that has failed.
            self.backends_mut()
                .try_for_each(|stage| stage.wait().map(drop))?;
            return Ok(Outputs::default());
        };
        let route = self.route_of(&step);
        let last = self.routes[route].len() - 1;
        for number in 0..last {
            self.collect(self.routes[route][number].0)?;
            self.launch(&step, number + 1)?;
        }
        let given = self.stages[self.routes[route][last].0].1.wait()?;
        let (program, exported) = (&self.program, &self.exported);
        let output = |value| {
            let earlier =
                || Readback::Rows(bytemuck::cast_slice(&exported[buffer(program, value)]));
            (value, given.get(value).unwrap_or_else(earlier))
        };
        Ok(Outputs(
            program
                .graph
                .output_values(step.wanted)
                .map(output)
                .collect(),
        ))
    }

    fn read(&mut self, output: Value) -> Result<&[f32]> {
        let route = &self.routes[self.step.as_ref().map_or(0, |step| self.route_of(step))];
        let producer = self.program.graph.producer(output);
        let (stage, _) = route[route.partition_point(|(_, segment)| segment.nodes.end <= producer)];
        self.stages[stage].1.read(output)
    }

    fn is_asynchronous(&self) -> bool {
        self.stages[self.routes[0][0].0].1.is_asynchronous()
    }

    fn save(&mut self, place: Place, out: &mut Vec<u8>) -> Result<()> {
        self.backends_mut()
            .try_for_each(|stage| stage.save(place, out))
    }

    fn restore(&mut self, place: Place, bytes: &mut &[u8]) -> Result<()> {
        self.backends_mut()
            .try_for_each(|stage| stage.restore(place, bytes))
    }

    fn copy(&mut self, from: Place, to: Place) -> Result<()> {
        self.backends_mut()
            .try_for_each(|stage| stage.copy(from, to))
    }

    fn state_layout(&self) -> String {
        let graph = &self.program.graph;
        let mut hash = crc32fast::Hasher::new();
        for (stage, segment) in &self.routes[0] {
            let device = self.stages[*stage].0;
            let operands = graph.nodes()[segment.nodes.clone()]
                .iter()
                .flat_map(|node| &node.operands);
            for state in operands.filter(|&&value| graph[value].is_state()) {
                hash.update(format!("{} {device:?};", state.index()).as_bytes());
            }
        }
        let parts: Vec<_> = self.backends().map(Backend::state_layout).collect();
        format!("split {:08x}: {}", hash.finalize(), parts.join(" + "))
    }

    fn warning(&self) -> Option<Cause> {
        self.backends().find_map(Backend::warning)
    }

    fn counters(&self) -> Option<Counters> {
        (self.backends().filter_map(Backend::counters)).reduce(|a, b| Counters {
            dispatches: a.dispatches + b.dispatches,
            submits: a.submits + b.submits,
            recorded_ahead: a.recorded_ahead + b.recorded_ahead,
            readback_bytes: a.readback_bytes + b.readback_bytes,
            streamed_bytes: a.streamed_bytes + b.streamed_bytes,
            weight_bytes: a.weight_bytes + b.weight_bytes,
        })
    }

    fn measure_peaks(&mut self) -> Result<Vec<Peak>> {
        let peaks = self.backends_mut().map(|stage| stage.measure_peaks());
        Ok(peaks.collect::<Result<Vec<_>>>()?.concat())
    }

    fn start_timing(&mut self, epoch: Instant) -> Result<()> {
        self.backends_mut()
            .try_for_each(|stage| stage.start_timing(epoch))
    }

    fn take_timings(&mut self) -> Vec<Timing> {
        let timings = self.backends_mut().enumerate().flat_map(|(device, stage)| {
            let own = stage.take_timings().into_iter();
            own.map(move |timing| Timing { device, ..timing })
        });
        timings.collect()
    }
}
