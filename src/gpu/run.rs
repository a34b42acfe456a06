//! A program on a device. A step makes no buffer, bind group or pipeline.

use std::ops::Range;
use std::time::Instant;

use kiln_backend::{Backend, Counters, Footprint, Peak, Place, Scores, Strips, Timing, Weights};
use kiln_base::Result;
use kiln_ir::{Bounds, Rows, Sequence, Step, Value, Weight};

use super::blueprint::{Best, BufferId, Extent, MOST_BEST, StreamedWeight, TuningKey};
use super::commands::{CommandList, DispatchTable, Transfer};
use super::device::Device;
use super::records::{FIRST_GROUP, FIRST_RECORD, RecordWriter, SERIAL, UNIFORM_BYTES};
use super::schedule::MOST_GEMV_TOKENS;
use super::staging::StagingBuffers;
use super::state::States;
use super::timer::GpuTimer;
use super::upload::{Cargo, Uploader};
use super::{Adapter, peak};

pub struct Gpu {
    pub(super) adapter: Adapter,
    pub(super) device: Device,
    pub(super) table: DispatchTable,
    pub(super) staging: StagingBuffers,
    pub(super) states: States,
    pub(super) records: RecordWriter,
    pub(super) weights: Weights,
    pub(super) streamed: Vec<(BufferId, StreamedWeight)>,
    /// For each value.
    pub(super) homes: Vec<Option<Home>>,
    pub(super) result: Value,
    pub(super) best: Option<Best>,
    pub(super) tuning_keys: Vec<TuningKey>,
    pub(super) split_rows: usize,
    pub(super) submission_work: usize,
    pub footprint: Footprint,

    pub(super) current: Current,
    /// The commands of the step that is expected next.
    pub(super) prepared: Option<(CommandList, wgpu::CommandBuffer)>,
    pub(super) timer: Option<GpuTimer>,
    /// What the last visit fetched, then the header, and then any receipts.
    pub(super) received: Vec<u32>,
    pub(super) serial: u32,
    pub(super) counters: Counters,
}

#[derive(Clone, Copy)]
pub struct Home {
    pub buffer: BufferId,
    pub rows: Rows,
}

/// The step that was started last.
#[derive(Default)]
pub struct Current {
    sequences: Vec<Sequence>,
    outputs: usize,
    best: usize,
    /// Whether the device has its records.
    is_sent: bool,
}

/// Values with their words, from another device.
pub type Imports<'a> = [(Value, &'a [u32])];

impl Current {
    fn extent(&self, split_rows: usize) -> Extent<'_> {
        let bounds = Bounds {
            tokens: self.sequences.last().map_or(0, |last| last.rows.end),
            outputs: self.outputs,
        };
        Extent::new(bounds, &self.sequences, self.best, split_rows)
    }

    /// One more token of each sequence, if each is being sampled and has room.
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
    /// Begins a step, of which the `best` numbers of each output may be enough.
    pub fn start(&mut self, step: &Step, best: Option<usize>) -> Result<()> {
        self.device.check()?;
        self.records.check(step)?;
        let width = self.homes[self.result.index()].map_or(0, |home| home.rows.width);
        let has_room = self
            .best
            .is_some_and(|best| step.outputs.len() <= best.outputs);
        let best = best.filter(|&count| count <= MOST_BEST && has_room);
        self.current.sequences.clone_from(&step.sequences);
        self.current.outputs = step.outputs.len();
        self.current.best = best.map_or(0, |count| count.min(width));
        self.current.is_sent = false;
        (self.records).write(step, &self.current.extent(self.split_rows));
        Ok(())
    }

    /// Runs some nodes of the step, and returns the words of `exports`, one after another.
    pub fn visit(
        &mut self,
        nodes: Range<usize>,
        imports: &Imports,
        exports: &[Value],
    ) -> Result<&[u32]> {
        let fetched = exports
            .iter()
            .map(|&value| self.transfer(value, &self.current));
        let list = self.list(&self.current, nodes, imports, fetched.collect());
        self.perform(list, imports, |_| None)
    }

    /// Runs the last nodes of the step.
    pub fn finish(&mut self, nodes: Range<usize>, imports: &Imports) -> Result<Scores<'_>> {
        let list = |gpu: &Self, step: &Current| {
            gpu.list(step, nodes.clone(), imports, vec![gpu.answer(step)])
        };
        let context = self.records.capacity().context;
        let is_only_visit = !self.current.is_sent && self.timer.is_none();
        let next = |gpu: &Self| {
            let next = gpu.current.expected_next(context).filter(|_| is_only_visit);
            next.map(|next| list(gpu, &next))
        };
        let is_best = self.current.best > 0;
        let words = self.perform(list(self, &self.current), imports, next)?;
        Ok(match is_best {
            true => Scores::Best(bytemuck::cast_slice(words)),
            false => Scores::All(bytemuck::cast_slice(words)),
        })
    }

    /// Uploads the weights of a guest node; of experts, only those that are `chosen`.
    pub fn receive_guest<'a>(
        &mut self,
        node: usize,
        chosen: Option<&[u32]>,
        packed: impl Fn(&Weight) -> Option<Strips<'a>>,
    ) -> Result<()> {
        let _watch = self.device.watch();
        let streamed = std::cell::Cell::new(0);
        let advance = |bytes| streamed.set(streamed.get() + bytes as u64);
        let mut uploader = Uploader::new(&self.device, &self.weights, &advance);
        for (id, StreamedWeight { matrix, shard, .. }) in
            self.streamed.iter().filter(|g| g.1.node == node)
        {
            let mut is_wanted = vec![chosen.is_none(); matrix.weight.stack];
            for &expert in chosen.unwrap_or_default() {
                if let Some(is_wanted) = is_wanted.get_mut(expert as usize) {
                    *is_wanted = true;
                }
            }
            let packed = packed(&matrix.weight);
            let cargo = Cargo {
                matrix,
                shard,
                packed,
            };
            uploader.matrices(&self.staging.buffers[id.0], &cargo, |index| {
                is_wanted[index]
            })?;
        }
        self.counters.streamed_bytes += streamed.get();
        Ok(())
    }

    fn transfer(&self, value: Value, step: &Current) -> Transfer {
        let home = self.homes[value.index()].expect("a value that crosses is used here");
        Transfer {
            buffer: home.buffer,
            bytes: 4 * home.rows.elements(step.extent(self.split_rows).bounds),
        }
    }

    fn answer(&self, step: &Current) -> Transfer {
        match self.best.filter(|_| step.best > 0) {
            Some(Best { buffer, .. }) => Transfer {
                buffer,
                bytes: 8 * step.best * step.outputs,
            },
            None => self.transfer(self.result, step),
        }
    }

    fn list(
        &self,
        step: &Current,
        nodes: Range<usize>,
        imports: &Imports,
        mut fetched: Vec<Transfer>,
    ) -> CommandList {
        let (buffer, extent) = (BufferId::INPUTS, step.extent(self.split_rows));
        let header = UNIFORM_BYTES as usize;
        let bytes = match step.is_sent {
            true => header,
            false => 4 * self.records.words_for(&extent),
        };
        let imports = imports.iter().map(|&(value, _)| self.transfer(value, step));
        fetched.push(Transfer {
            buffer,
            bytes: header,
        });
        CommandList {
            sent: [Transfer { buffer, bytes }]
                .into_iter()
                .chain(imports)
                .collect(),
            runs: self.table.runs(nodes, &extent),
            first_group: 0,
            fetched,
            receipt: None,
        }
    }

    /// Submits `list`, makes and records `next` while the device works, and waits.
    fn perform(
        &mut self,
        list: CommandList,
        imports: &Imports,
        next: impl FnOnce(&Self) -> Option<CommandList>,
    ) -> Result<&[u32]> {
        self.device.check()?;
        let watch = self.device.watch();
        self.serial = self.serial.wrapping_add(1);
        let words = self.records.words();
        words[SERIAL] = self.serial;
        let parcels = [&*words]
            .into_iter()
            .chain(imports.iter().map(|import| import.1));
        let parcels = parcels.zip(&list.sent);
        (self.staging).post(
            &self.device,
            parcels.map(|(words, to)| &words[..to.bytes / 4]),
        )?;
        self.current.is_sent = true;

        let fetched: usize = list.fetched.iter().map(|transfer| transfer.bytes).sum();
        let is_prefill = self.current.extent(self.split_rows).bounds.tokens > MOST_GEMV_TOKENS;
        let budget = if is_prefill {
            self.submission_work
        } else {
            usize::MAX
        };
        let mut first_group = 0;
        let lists = self.table.cut(list, budget);
        let bytes = fetched + 4 * (lists.len() - 1).min(StagingBuffers::MOST_RECEIPTS);
        for (index, list) in lists.into_iter().enumerate() {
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
            self.submit(&list)?;
        }
        self.prepared = next(self).map(|next| {
            let commands = self.record(&next);
            (next, commands)
        });

        self.staging
            .collect(&self.device, bytes, &mut self.received)?;
        drop(watch);
        self.device.check()?;
        self.counters.readback_bytes += bytes as u64;
        // A driver may drop a submission that timed out without a word, which would leave the last
        // one's result in the inbox. The serial number would then be the last one's too.
        let (words, rest) = self.received.split_at(fetched / 4 - FIRST_RECORD);
        let mut serials = rest[FIRST_RECORD..].iter().chain([&rest[SERIAL]]);
        match serials.all(|&serial| serial == self.serial) {
            true => Ok(words),
            false => Err(self.device.lose("it did not finish a step")),
        }
    }

    fn record(&self, list: &CommandList) -> wgpu::CommandBuffer {
        let (timer, encoder) = (self.timer.as_ref(), self.device.encoder());
        (self.table).record(list, &self.staging, timer, encoder)
    }

    fn submit(&mut self, list: &CommandList) -> Result<()> {
        let prepared = self.prepared.take_if(|(expected, _)| expected == list);
        self.counters.recorded_ahead += u64::from(prepared.is_some());
        let commands = prepared.map_or_else(|| self.record(list), |(_, commands)| commands);
        let submitted = Instant::now();
        self.device.queue.submit([commands]);
        self.counters.submits += 1;
        self.counters.dispatches += list.runs.len() as u64;
        match &mut self.timer {
            Some(timer) => timer.read(&self.device, &self.table, list, submitted),
            None => self.device.check(),
        }
    }

    /// Those that the current step reaches.
    pub(super) fn running_keys(&self) -> Vec<usize> {
        let runs = (self.table).runs(0..usize::MAX, &self.current.extent(self.split_rows));
        let candidates = runs
            .iter()
            .filter_map(|run| self.table.dispatches[run.0].candidate);
        let tuning_keys: std::collections::BTreeSet<_> = candidates.map(|own| own.key).collect();
        tuning_keys.into_iter().collect()
    }

    pub fn measure_peak(&self) -> Result<Peak> {
        peak::measure(&self.adapter)
    }

    /// Times every kernel from now on, on a clock that `began` then.
    pub fn start_stopwatch(&mut self, began: Instant) -> Result<()> {
        self.prepared = None;
        self.timer = Some((self.device).watching(|| GpuTimer::new(&self.device, began))?);
        Ok(())
    }
}

impl Backend for Gpu {
    fn bounds(&self) -> Bounds {
        self.records.capacity().step
    }

    fn run(&mut self, step: &Step) -> Result<&[f32]> {
        self.start(step, None)?;
        Ok(self.finish(0..usize::MAX, &[])?.all())
    }

    fn run_best(&mut self, step: &Step, count: usize) -> Result<Scores<'_>> {
        self.start(step, Some(count))?;
        self.finish(0..usize::MAX, &[])
    }

    fn rows(&mut self) -> Result<&[f32]> {
        self.visit(0..0, &[], &[self.result])
            .map(bytemuck::cast_slice)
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

    fn start_profile(&mut self) -> Result<Vec<Peak>> {
        let peak = self.measure_peak()?;
        self.start_stopwatch(Instant::now())?;
        Ok(vec![peak])
    }

    fn take_timings(&mut self) -> Vec<Timing> {
        let timings = self
            .timer
            .iter_mut()
            .flat_map(|watch| watch.timings.drain(..));
        timings.map(|(timing, _)| timing).collect()
    }
}
