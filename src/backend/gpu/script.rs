//! The commands of a step as plain data, so that two steps can be compared and a long one cut.

use std::ops::Range;

use super::blueprint::{BufferId, Candidate, Extent, Grid, Launch};
use super::mail::Mail;
use super::stopwatch::Stopwatch;

/// The dispatches of a loaded program.
pub struct Repertoire {
    pub dispatches: Vec<Dispatch>,
    /// For each site, the candidate that runs.
    pub chosen: Vec<usize>,
    /// The most workgroups in one dimension.
    pub grid_width: usize,
}

pub struct Dispatch {
    pub name: String,
    pub node: usize,
    pub candidate: Option<Candidate>,
    pub pipeline: wgpu::ComputePipeline,
    pub bindings: wgpu::BindGroup,
    pub grid: Grid,
}

/// What one submission does.
#[derive(Default, PartialEq)]
pub struct Script {
    /// From the outbox, in which they lie one after another.
    pub sent: Vec<Transfer>,
    /// Indices of dispatches.
    pub runs: Vec<(usize, Launch)>,
    /// Where its one run starts, if that is a slice.
    pub first_group: usize,
    /// To the inbox, likewise.
    pub fetched: Vec<Transfer>,
    /// One that fetches nothing leaves the serial number at this place in the inbox instead.
    pub receipt: Option<usize>,
}

/// The first bytes of a buffer.
#[derive(Clone, Copy, PartialEq)]
pub struct Transfer {
    pub buffer: BufferId,
    pub bytes: usize,
}

impl Repertoire {
    /// The dispatches of `nodes` that a step of this size calls for.
    pub fn runs(&self, nodes: Range<usize>, extent: &Extent) -> Vec<(usize, Launch)> {
        let [first, end] = [nodes.start, nodes.end]
            .map(|node| (self.dispatches).partition_point(|dispatch| dispatch.node < node));
        let run = |index: usize| {
            let Dispatch {
                candidate, grid, ..
            } = &self.dispatches[index];
            let is_chosen = candidate.is_none_or(|own| self.chosen[own.site] == own.index);
            let launch = is_chosen.then(|| grid(extent))?;
            (launch.workgroups > 0).then_some((index, launch))
        };
        (first..end).filter_map(run).collect()
    }

    /// Into submissions of at most `budget` work. A dispatch that has more is run in slices.
    pub fn cut(&self, whole: Script, budget: usize) -> Vec<Script> {
        let sent = whole.sent;
        let mut scripts = vec![Script {
            sent,
            ..Script::default()
        }];
        let mut work = 0usize;
        for (index, launch) in whole.runs {
            // A folded grid has spare workgroups, which would repeat some of the next slice.
            let slice = match launch.work.div_ceil(budget) {
                0 | 1 => launch.workgroups,
                slices => launch.workgroups.div_ceil(slices).min(self.grid_width),
            };
            for first_group in (0..launch.workgroups).step_by(slice) {
                let part = launch.part(slice.min(launch.workgroups - first_group));
                let last = &scripts[scripts.len() - 1];
                let is_full = work.saturating_add(part.work) > budget
                    || last.runs.len() == Stopwatch::MOST_RUNS;
                if first_group > 0 || last.first_group > 0 || (is_full && !last.runs.is_empty()) {
                    work = 0;
                    scripts.push(Script {
                        first_group,
                        ..Script::default()
                    });
                }
                work = work.saturating_add(part.work);
                let last = scripts.len() - 1;
                scripts[last].runs.push((index, part));
            }
        }
        let last = scripts.len() - 1;
        let after: usize = whole.fetched.iter().map(|transfer| transfer.bytes).sum();
        for (index, script) in scripts[..last].iter_mut().enumerate() {
            script.receipt = Some(after + 4 * (index % Mail::MOST_RECEIPTS));
        }
        scripts[last].fetched = whole.fetched;
        scripts
    }

    pub fn record(
        &self,
        script: &Script,
        mail: &Mail,
        stopwatch: Option<&Stopwatch>,
        mut encoder: wgpu::CommandEncoder,
    ) -> wgpu::CommandBuffer {
        mail.record_sending(&script.sent, &mut encoder);
        // Only the ends of a pass can be timed on every device.
        let per_pass = stopwatch.map_or(script.runs.len().max(1), |_| 1);
        for (number, runs) in script.runs.chunks(per_pass).enumerate() {
            let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor {
                label: None,
                timestamp_writes: stopwatch.map(|stopwatch| stopwatch.around(number)),
            });
            for &(index, Launch { workgroups, .. }) in runs {
                let height = workgroups.div_ceil(self.grid_width);
                pass.set_pipeline(&self.dispatches[index].pipeline);
                pass.set_bind_group(0, &self.dispatches[index].bindings, &[]);
                pass.dispatch_workgroups(workgroups.div_ceil(height) as u32, height as u32, 1);
            }
        }
        if let Some(stopwatch) = stopwatch {
            stopwatch.record_reading(script.runs.len(), &mut encoder);
        }
        mail.record_fetching(&script.fetched, &mut encoder);
        if let Some(place) = script.receipt {
            mail.record_receipt(place, &mut encoder);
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
            work: self.work / self.workgroups * workgroups,
            bytes: self.bytes / self.workgroups * workgroups,
        }
    }
}
