//! The commands of a step as plain data, so that two steps can be compared and a long one cut.

use std::ops::Range;

use kiln_ir::{Demand, OutputSet};

use super::blueprint::{Candidate, GridFn, Launch, StepExtent};
use super::staging::{StagingBuffers, Transfer};
use super::timer::GpuTimer;

/// The dispatches of a loaded program.
pub struct DispatchTable {
    pub dispatches: Vec<BoundDispatch>,
    /// For each tuning key, the candidate that runs.
    pub chosen: Vec<usize>,
    /// The most workgroups in one dimension.
    pub grid_width: usize,
}

pub struct BoundDispatch {
    pub name: String,
    pub node: usize,
    pub demand: Demand,
    pub candidate: Option<Candidate>,
    pub pipeline: wgpu::ComputePipeline,
    pub bindings: wgpu::BindGroup,
    pub grid: GridFn,
}

/// What one submission does.
#[derive(Default, PartialEq)]
pub struct CommandList {
    /// The copies from the upload buffer, in which they lie one after another.
    pub sent: Vec<Transfer>,
    /// The dispatches to run, by their indices in the table, with their sizes.
    pub runs: Vec<(usize, Launch)>,
    /// If the list is one slice of a dispatch, the workgroup at which that slice starts.
    pub first_group: usize,
    /// The copies to the readback buffer, in which they lie one after another.
    pub fetched: Vec<Transfer>,
    /// A list that fetches nothing copies the step's serial number to this place in the readback
    /// buffer, which proves that it ran.
    pub receipt: Option<usize>,
}

impl DispatchTable {
    /// The dispatches of `nodes` that a step of this size calls for, to give the `wanted` outputs.
    pub fn runs(
        &self,
        nodes: Range<usize>,
        wanted: OutputSet,
        extent: &StepExtent,
    ) -> Vec<(usize, Launch)> {
        let [first, end] = [nodes.start, nodes.end]
            .map(|node| (self.dispatches).partition_point(|dispatch| dispatch.node < node));
        let run = |index: usize| {
            let BoundDispatch {
                candidate,
                grid,
                demand,
                ..
            } = &self.dispatches[index];
            let is_chosen = candidate.is_none_or(|own| self.chosen[own.key] == own.index);
            let is_needed = demand.includes(wanted, extent.bounds.outputs);
            let launch = (is_chosen && is_needed).then(|| grid(extent))?;
            (launch.workgroups > 0).then_some((index, launch))
        };
        (first..end).filter_map(run).collect()
    }

    /// Cuts a list into submissions of at most `budget` work.
    /// A dispatch that has more is run in slices.
    pub fn cut(&self, whole: CommandList, budget: u64) -> Vec<CommandList> {
        let sent = whole.sent;
        let mut lists = vec![CommandList {
            sent,
            ..CommandList::default()
        }];
        let mut work = 0u64;
        for (index, launch) in whole.runs {
            // A folded grid has spare workgroups, which would repeat some of the next slice.
            let slice = match launch.work.div_ceil(budget) {
                0 | 1 => launch.workgroups,
                slices => launch
                    .workgroups
                    .div_ceil(slices as usize)
                    .min(self.grid_width),
            };
            for first_group in (0..launch.workgroups).step_by(slice) {
                let part = launch.part(slice.min(launch.workgroups - first_group));
                let last = &lists[lists.len() - 1];
                let is_full = work.saturating_add(part.work) > budget
                    || last.runs.len() == GpuTimer::MOST_RUNS;
                if first_group > 0 || last.first_group > 0 || (is_full && !last.runs.is_empty()) {
                    work = 0;
                    lists.push(CommandList {
                        first_group,
                        ..CommandList::default()
                    });
                }
                work = work.saturating_add(part.work);
                let last = lists.len() - 1;
                lists[last].runs.push((index, part));
            }
        }
        let last = lists.len() - 1;
        let after: usize = whole.fetched.iter().map(|transfer| transfer.bytes).sum();
        for (index, list) in lists[..last].iter_mut().enumerate() {
            list.receipt = Some(after + 4 * (index % StagingBuffers::MOST_RECEIPTS));
        }
        lists[last].fetched = whole.fetched;
        lists
    }

    pub fn record(
        &self,
        list: &CommandList,
        staging: &StagingBuffers,
        timer: Option<&GpuTimer>,
        mut encoder: wgpu::CommandEncoder,
    ) -> wgpu::CommandBuffer {
        staging.record_uploads(&list.sent, &mut encoder);
        // Only the ends of a pass can be timed on every device.
        let per_pass = timer.map_or(list.runs.len().max(1), |_| 1);
        for (number, runs) in list.runs.chunks(per_pass).enumerate() {
            let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor {
                label: None,
                timestamp_writes: timer.map(|timer| timer.around(number)),
            });
            for &(index, Launch { workgroups, .. }) in runs {
                let height = workgroups.div_ceil(self.grid_width);
                pass.set_pipeline(&self.dispatches[index].pipeline);
                pass.set_bind_group(0, &self.dispatches[index].bindings, &[]);
                pass.dispatch_workgroups(workgroups.div_ceil(height) as u32, height as u32, 1);
            }
        }
        if let Some(timer) = timer {
            timer.record_reading(list.runs.len(), &mut encoder);
        }
        staging.record_readbacks(&list.fetched, &mut encoder);
        if let Some(place) = list.receipt {
            staging.record_receipt(place, &mut encoder);
        }
        encoder.finish()
    }
}

impl Launch {
    fn part(self, workgroups: usize) -> Self {
        if workgroups == self.workgroups {
            return self;
        }
        Self {
            workgroups,
            work: self.work / self.workgroups as u64 * workgroups as u64,
            bytes: self.bytes / self.workgroups as u64 * workgroups as u64,
        }
    }
}
