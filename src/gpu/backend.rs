//! A program that is loaded on a GPU. A step makes no buffer, bind group or pipeline.

use std::sync::Arc;

use kiln_backend::{
    Backend, CheckedStep, Counters, Inbound, Outputs, Peak, Place, Readback, Resident, Segment,
    StepLimits, Timing, Weights,
};
use kiln_base::Result;
use kiln_base::time::Instant;
use kiln_ir::{Bounds, Graph, OutputSet, Rows, Sequence, Value};

use super::adapter::Adapter;
use super::blueprint::{
    BufferId, MAX_TOP_K, SplitRows, StepExtent, StreamedWeight, TopK, TuningKey,
};
use super::commands::{CommandList, DispatchTable};
use super::device::DeviceHandle;
use super::pace::Pace;
use super::peak;
use super::records::{FIRST_GROUP, FIRST_RECORD, RecordWriter, SERIAL, UNIFORM_BYTES};
use super::schedule::MAX_GEMV_TOKENS;
use super::staging::{StagingBuffers, Transfer};
use super::state::StateStore;
use super::timer::GpuTimer;
use super::upload::{ShardUpload, Uploader};

pub struct Gpu {
    pub(super) adapter: Adapter,
    pub(super) graph: Graph,
    pub(super) limits: StepLimits,
    pub(super) device: DeviceHandle,
    pub(super) table: DispatchTable,
    pub(super) staging: StagingBuffers,
    pub(super) states: StateStore,
    pub(super) records: RecordWriter,
    pub(super) weights: Weights,
    /// Keeps its weights in the device's cache, where other graphs find them.
    pub(super) _resident: Vec<Arc<Resident<wgpu::Buffer>>>,
    pub(super) streamed: Vec<(BufferId, StreamedWeight)>,
    /// Where each value is on the device, indexed by value.
    pub(super) locations: Vec<Option<ValueLocation>>,
    pub(super) top_k: Option<TopK>,
    pub(super) tuning_keys: Vec<TuningKey>,
    pub(super) split_rows: SplitRows,
    pub(super) pace: Pace,
    /// The step whose records were written last, and its shape.
    pub(super) step: Option<CheckedStep>,
    pub(super) shape: StepShape,
    pub(super) in_flight: Option<InFlight>,
    /// The commands of the step that is expected next.
    pub(super) prepared: Option<(CommandList, wgpu::CommandBuffer)>,
    pub(super) timer: Option<GpuTimer>,
    /// What the last segment read back, then the step's header, and then any receipts.
    pub(super) received: Vec<u32>,
    pub(super) serial: u32,
    pub(super) counters: Counters,
}

#[derive(Clone, Copy)]
pub struct ValueLocation {
    pub buffer: BufferId,
    pub rows: Rows,
}

/// All that a step's commands depend on. Its tokens and pages are only data in its records.
#[derive(Default)]
pub struct StepShape {
    sequences: Vec<Sequence>,
    outputs: usize,
    wanted: OutputSet,
    /// How many of the highest numbers the device picks from each row of the leading output. 0 means
    /// whole rows.
    top_k: usize,
    /// Whether the device has the step's records.
    is_sent: bool,
}

/// A segment that has been submitted.
pub struct InFlight {
    segment: Segment,
    fetches: Vec<Fetch>,
    /// How many submissions it was cut into.
    submissions: usize,
    /// For a prefill, its multiply-adds and when it was submitted.
    timed: Option<(u64, Instant)>,
    /// Whether the next step is likely to run just this segment again, one token further on.
    may_repeat: bool,
}

/// One value on its way back to the host.
struct Fetch {
    value: Value,
    is_top_k: bool,
    transfer: Transfer,
}

impl StepShape {
    fn extent(&self, split_rows: SplitRows) -> StepExtent<'_> {
        let bounds = Bounds {
            tokens: self.sequences.last().map_or(0, |last| last.rows.end),
            outputs: self.outputs,
        };
        StepExtent::new(bounds, &self.sequences, self.top_k, split_rows)
    }

    /// Predicts the shape of the next decode step: one more token of each sequence, if each is
    /// being sampled and has room.
    fn expected_next(&self, context: usize) -> Option<Self> {
        let follow = |(row, sequence): (usize, &Sequence)| {
            (sequence.end() < context).then(|| Sequence {
                rows: row..row + 1,
                position: sequence.end(),
                ..sequence.clone()
            })
        };
        let sequences = self.sequences.iter().enumerate().map(follow);
        let next = Self {
            sequences: sequences.collect::<Option<_>>()?,
            is_sent: false,
            ..*self
        };
        (self.outputs == self.sequences.len()).then_some(next)
    }
}

impl Gpu {
    /// Writes the records of a step, unless it is the current one.
    pub(super) fn begin(&mut self, step: &CheckedStep) -> Result<()> {
        if self.step.as_ref().is_some_and(|own| own.is(step)) {
            return Ok(());
        }
        self.limits.admit(step)?;
        let width = self.graph[self.graph.leading_output(step.wanted)].width();
        let has_room = self
            .top_k
            .is_some_and(|it| step.outputs.len() <= it.outputs);
        let top_k = step.top_k.filter(|&k| k <= MAX_TOP_K && has_room);
        self.shape = StepShape {
            sequences: step.sequences.clone(),
            outputs: step.outputs.len(),
            wanted: step.wanted,
            top_k: top_k.map_or(0, |k| k.min(width)),
            is_sent: false,
        };
        self.records
            .write(step, &self.shape.extent(self.split_rows));
        self.step = Some(step.clone());
        Ok(())
    }

    /// Uploads the weights of a streamed node; of a stack of experts, only those that are chosen.
    fn stream_weights(&mut self, node: usize, inbound: Inbound) -> Result<()> {
        let streamed = std::cell::Cell::new(0);
        let advance = |bytes| streamed.set(streamed.get() + bytes as u64);
        let mut uploader = Uploader::new(&self.device, &self.weights, &advance);
        for (id, StreamedWeight { matrix, shard, .. }) in
            self.streamed.iter().filter(|it| it.1.node == node)
        {
            let mut is_wanted = vec![inbound.experts.is_none(); matrix.weight.stack];
            for &expert in inbound.experts.unwrap_or_default() {
                if let Some(is_wanted) = is_wanted.get_mut(expert as usize) {
                    *is_wanted = true;
                }
            }
            let packed = inbound.weights.and_then(|host| host.strips(&matrix.weight));
            let upload = ShardUpload {
                matrix,
                shard,
                packed,
            };
            uploader.matrices(&self.staging.buffers[id.0], &upload, |index| {
                is_wanted[index]
            })?;
        }
        self.counters.streamed_bytes += streamed.get();
        Ok(())
    }

    fn transfer(&self, value: Value, shape: &StepShape) -> Transfer {
        let location = self.locations[value.index()].expect("a value that crosses is used here");
        Transfer {
            buffer: location.buffer,
            bytes: 4 * location.rows.elements(shape.extent(self.split_rows).bounds),
        }
    }

    /// The wanted outputs that the segment computes, and then its exports.
    fn fetches(&self, shape: &StepShape, segment: &Segment) -> Vec<Fetch> {
        let whole = |value| Fetch {
            value,
            is_top_k: false,
            transfer: self.transfer(value, shape),
        };
        let output = |value| match self.top_k {
            Some(TopK { buffer, .. })
                if shape.top_k > 0 && value == self.graph.leading_output(shape.wanted) =>
            {
                let bytes = 8 * shape.top_k * shape.outputs;
                Fetch {
                    value,
                    is_top_k: true,
                    transfer: Transfer { buffer, bytes },
                }
            }
            _ => whole(value),
        };
        let is_computed = |value: &Value| {
            self.locations[value.index()].is_some()
                && segment.nodes.contains(&self.graph.producer(*value))
        };
        let outputs = self.graph.output_values(shape.wanted).filter(is_computed);
        outputs
            .map(output)
            .chain(segment.exports.iter().copied().map(whole))
            .collect()
    }

    fn commands(&self, shape: &StepShape, segment: &Segment, fetches: &[Fetch]) -> CommandList {
        let (buffer, extent) = (BufferId::INPUTS, shape.extent(self.split_rows));
        let header = Transfer {
            buffer,
            bytes: UNIFORM_BYTES as usize,
        };
        let records = match shape.is_sent {
            true => header,
            false => Transfer {
                buffer,
                bytes: 4 * self.records.words_for(&extent),
            },
        };
        let imports = segment
            .imports
            .iter()
            .map(|&value| self.transfer(value, shape));
        CommandList {
            sent: [records].into_iter().chain(imports).collect(),
            runs: self
                .table
                .runs(segment.nodes.clone(), shape.wanted, &extent),
            first_group: 0,
            fetched: fetches
                .iter()
                .map(|it| it.transfer)
                .chain([header])
                .collect(),
            receipt: None,
        }
    }

    /// Submits a segment of the current step, in as many pieces as a driver's watchdog needs.
    fn launch(&mut self, segment: &Segment, imports: &[&[u32]]) -> Result<()> {
        let fetches = self.fetches(&self.shape, segment);
        let list = self.commands(&self.shape, segment, &fetches);
        self.serial = self.serial.wrapping_add(1);
        let words = self.records.words();
        words[SERIAL] = self.serial;
        let parts = [&*words]
            .into_iter()
            .chain(imports.iter().copied())
            .zip(&list.sent);
        (self.staging).fill_upload(
            &self.device,
            parts.map(|(words, to)| &words[..to.bytes / 4]),
        )?;
        let is_first = !std::mem::replace(&mut self.shape.is_sent, true);

        let is_prefill = self.shape.extent(self.split_rows).bounds.tokens > MAX_GEMV_TOKENS;
        let budget = if is_prefill {
            self.pace.submission_work
        } else {
            u64::MAX
        };
        let work = list
            .runs
            .iter()
            .fold(0, |sum: u64, run| sum.saturating_add(run.1.work));
        let timed = is_prefill.then(|| (work, Instant::now()));
        let (lists, mut first_group) = (self.table.cut(list, budget), 0);
        for (index, list) in lists.iter().enumerate() {
            if index > 0 {
                self.device.give_way()?;
            }
            if std::mem::replace(&mut first_group, list.first_group) != first_group {
                let (inputs, word) = (
                    &self.staging.buffers[BufferId::INPUTS.0],
                    first_group as u32,
                );
                (self.device.queue).write_buffer(
                    inputs,
                    4 * FIRST_GROUP as u64,
                    &word.to_le_bytes(),
                );
            }
            self.submit_list(list)?;
        }
        let leading = self.graph.leading_output(self.shape.wanted);
        let is_last = segment.nodes.contains(&self.graph.producer(leading));
        self.in_flight = Some(InFlight {
            segment: segment.clone(),
            fetches,
            submissions: lists.len(),
            timed,
            may_repeat: is_first && is_last && self.timer.is_none(),
        });
        Ok(())
    }

    fn record(&self, list: &CommandList) -> wgpu::CommandBuffer {
        (self.table).record(
            list,
            &self.staging,
            self.timer.as_ref(),
            self.device.encoder(),
        )
    }

    fn submit_list(&mut self, list: &CommandList) -> Result<()> {
        let prepared = self.prepared.take_if(|(expected, _)| expected == list);
        self.counters.recorded_ahead += u64::from(prepared.is_some());
        let commands = prepared.map_or_else(|| self.record(list), |(_, commands)| commands);
        let submitted = Instant::now();
        self.device.queue.submit([commands]);
        self.counters.submits += 1;
        self.counters.dispatches += list.runs.len() as u64;
        let runs = list.runs.iter().map(|&(index, launch)| {
            let dispatch = &self.table.dispatches[index];
            (&*dispatch.name, dispatch.candidate, launch)
        });
        match &mut self.timer {
            Some(timer) => timer.read(&self.device, runs, submitted),
            None => self.device.check(),
        }
    }

    /// Builds and records the commands of the next token while the device works on this one.
    fn record_ahead(&mut self, in_flight: &InFlight) {
        let next = self.shape.expected_next(self.records.capacity().context);
        self.prepared = next.filter(|_| in_flight.may_repeat).map(|shape| {
            let fetches = self.fetches(&shape, &in_flight.segment);
            let list = self.commands(&shape, &in_flight.segment, &fetches);
            let commands = self.record(&list);
            (list, commands)
        });
    }

    /// The tuning keys of the kernels that the current step runs.
    pub(super) fn running_keys(&self) -> Vec<usize> {
        let extent = self.shape.extent(self.split_rows);
        let runs = self.table.runs(0..usize::MAX, self.shape.wanted, &extent);
        let candidates = runs
            .iter()
            .filter_map(|run| self.table.dispatches[run.0].candidate);
        let keys: std::collections::BTreeSet<_> = candidates.map(|own| own.key).collect();
        keys.into_iter().collect()
    }
}

impl Backend for Gpu {
    fn limits(&self) -> &StepLimits {
        &self.limits
    }

    fn submit_segment(
        &mut self,
        step: &CheckedStep,
        segment: &Segment,
        inbound: Inbound,
    ) -> Result<()> {
        self.wait()?;
        self.begin(step)?;
        let _watch = self.device.watch();
        if segment.is_streamed {
            self.stream_weights(segment.nodes.start, inbound)?;
        }
        self.launch(segment, inbound.imports)
    }

    fn wait(&mut self) -> Result<Outputs<'_>> {
        self.device.check()?;
        let Some(in_flight) = self.in_flight.take() else {
            return Ok(Outputs::default());
        };
        let watch = self.device.watch();
        self.record_ahead(&in_flight);
        let fetched: usize = in_flight.fetches.iter().map(|it| it.transfer.bytes).sum();
        let receipts = (in_flight.submissions - 1).min(StagingBuffers::MOST_RECEIPTS);
        let bytes = fetched + UNIFORM_BYTES as usize + 4 * receipts;
        let outcome = self
            .staging
            .read_back(&self.device, bytes, &mut self.received);
        drop(watch);
        self.device.check().and(outcome)?;
        if let Some((work, submitted)) = in_flight.timed {
            self.pace.observe(work, submitted.elapsed());
        }
        self.counters.readback_bytes += bytes as u64;

        // A driver may drop a submission that timed out without a word, which would leave the last
        // step's result in the readback buffer. The serial number would then be the last one's too.
        let (mut words, rest) = self.received.split_at(fetched / 4);
        let mut serials = rest[FIRST_RECORD..].iter().chain([&rest[SERIAL]]);
        if serials.any(|&serial| serial != self.serial) {
            return Err(self.device.lose("it did not finish a step"));
        }
        let readback = |fetch: Fetch| {
            let own = words
                .split_off(..fetch.transfer.bytes / 4)
                .expect("all were fetched");
            match fetch.is_top_k {
                true => (fetch.value, Readback::TopK(bytemuck::cast_slice(own))),
                false => (fetch.value, Readback::Rows(bytemuck::cast_slice(own))),
            }
        };
        Ok(Outputs(
            in_flight.fetches.into_iter().map(readback).collect(),
        ))
    }

    fn read(&mut self, output: Value) -> Result<&[f32]> {
        let step = self.step.clone().expect("loading runs a step");
        let segment = Segment {
            exports: vec![output],
            ..Segment::of(0..0)
        };
        self.submit_segment(&step, &segment, Inbound::default())?;
        Ok(self.wait()?.first().rows())
    }

    fn is_asynchronous(&self) -> bool {
        true
    }

    fn save(&mut self, place: Place, out: &mut Vec<u8>) -> Result<()> {
        (self.device).watching(|| self.states.save(&self.device, place, out))
    }

    fn restore(&mut self, place: Place, bytes: &mut &[u8]) -> Result<()> {
        (self.device).watching(|| self.states.restore(&self.device, place, bytes))
    }

    fn copy(&mut self, from: Place, to: Place) -> Result<()> {
        (self.device).watching(|| self.states.copy(&self.device, from, to))
    }

    fn state_layout(&self) -> String {
        let types = self.records.capacity().cache_types;
        format!("gpu-1 {} {}", types.keys.name(), types.values.name())
    }

    fn counters(&self) -> Option<Counters> {
        Some(self.counters)
    }

    fn measure_peaks(&mut self) -> Result<Vec<Peak>> {
        Ok(vec![peak::measure(&self.adapter)?])
    }

    fn start_timing(&mut self, epoch: Instant) -> Result<()> {
        self.prepared = None;
        self.timer = Some((self.device).watching(|| GpuTimer::new(&self.device, epoch))?);
        Ok(())
    }

    fn take_timings(&mut self) -> Vec<Timing> {
        let timings = self
            .timer
            .iter_mut()
            .flat_map(|timer| timer.timings.drain(..));
        timings.map(|(timing, _)| timing).collect()
    }
}
