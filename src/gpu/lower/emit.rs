//! From kernels to modules and dispatches.
//!
//! In decode the gap between two dispatches costs more than a small kernel does. So small kernels
//! that follow each other and touch none of each other's results, such as the norms of Q and K,
//! become one module, whose workgroups take turns.

use std::fmt::Display;

use super::kernel::{Binding, Kernel};
use super::{Choice, Lowering};
use crate::blueprint::{Candidate, Dispatch, Extent, Grid, Launch, Module, TuningKey};
use crate::wgsl::Source;

/// The suffixes of the kernels in a module.
const MEMBERS: [&str; 4] = ["0", "1", "2", "3"];

/// A small kernel that others may still join.
pub struct Waiting {
    kernel: Kernel,
    grid: Grid,
    node: usize,
}

impl Lowering<'_> {
    /// Lowers a kernel under the schedule that was chosen for `key`, or under each candidate.
    pub(super) fn scheduled<S: Copy + Display>(
        &mut self,
        key: &str,
        candidates: Vec<S>,
        mut lower: impl FnMut(&mut Self, S),
    ) {
        if let Choice::Tuned(schedules) = self.choice {
            let is_tuned = |one: &&S| schedules.get(key) == Some(&one.to_string());
            return lower(
                self,
                *candidates.iter().find(is_tuned).unwrap_or(&candidates[0]),
            );
        }
        self.flush();
        let names: Vec<_> = candidates.iter().map(S::to_string).collect();
        let is_same = |other: &TuningKey| other.name == key && other.candidates == names;
        let key = self
            .tuning_keys
            .iter()
            .position(is_same)
            .unwrap_or_else(|| {
                self.tuning_keys.push(TuningKey {
                    name: key.into(),
                    node: self.node,
                    candidates: names,
                });
                self.tuning_keys.len() - 1
            });
        for (index, schedule) in candidates.into_iter().enumerate() {
            self.candidate = Some(Candidate { key, index });
            lower(self, schedule);
        }
        self.candidate = None;
    }

    /// Appends a dispatch of `kernel`, on the grid that `grid` gives for each step.
    pub(super) fn dispatch(
        &mut self,
        kernel: Kernel,
        grid: impl Fn(&Extent) -> Launch + Send + 'static,
    ) {
        self.flush();
        self.dispatch_small(kernel, Box::new(grid));
        self.flush();
    }

    /// The same for a kernel that is right in every step, and on any larger grid too.
    pub(super) fn dispatch_small(&mut self, mut kernel: Kernel, grid: Grid) {
        if !kernel.io.vectors.is_empty() {
            kernel.io.buffers.push(Binding {
                buffer: self.buffers.vectors(&kernel.io.vectors),
                name: "params".into(),
                element: "vec4f",
                is_written: false,
            });
        }
        if !self.can_join(&kernel) {
            self.flush();
        }
        let node = self.node;
        self.waiting.push(Waiting { kernel, grid, node });
    }

    fn can_join(&self, kernel: &Kernel) -> bool {
        let others = || self.waiting.iter().map(|waiting| &waiting.kernel);
        let bound = || others().flat_map(|other| &other.io.buffers);
        let clashes = |own: &Binding| {
            bound().any(|other| other.buffer == own.buffer && (other.is_written || own.is_written))
        };
        self.waiting.len() < MEMBERS.len()
            && others().all(|other| other.threads == kernel.threads)
            && bound().count() + kernel.io.buffers.len() <= self.target.storage_buffers
            && !kernel.io.buffers.iter().any(clashes)
    }

    /// Makes one dispatch of the kernels that wait.
    pub(super) fn flush(&mut self) {
        let waiting = std::mem::take(&mut self.waiting);
        let Some(node) = waiting.last().map(|last| last.node) else {
            return;
        };
        let (kernels, grids): (Vec<_>, Vec<_>) =
            waiting.into_iter().map(|w| (w.kernel, w.grid)).unzip();
        let bindings = || kernels.iter().flat_map(|kernel| &kernel.io.buffers);
        let source = module_source(&kernels, self.target.subgroups.is_some());
        let module = *self.module_of.entry(source).or_insert_with_key(|source| {
            let names: Vec<_> = kernels.iter().map(|kernel| &kernel.name[..]).collect();
            self.modules.push(Module {
                name: names.join("+"),
                source: source.clone(),
                writes: bindings().map(|binding| binding.is_written).collect(),
            });
            self.modules.len() - 1
        });
        self.dispatches.push(Dispatch {
            module,
            node,
            candidate: self.candidate,
            buffers: bindings().map(|binding| binding.buffer).collect(),
            grid: interleaved(grids),
        });
    }
}

fn interleaved(mut grids: Vec<Grid>) -> Grid {
    if grids.len() == 1 {
        return grids.remove(0);
    }
    Box::new(move |step| {
        let largest = grids.iter().map(|grid| grid(step).workgroups).max();
        Launch::light(grids.len() * largest.unwrap_or(0))
    })
}

fn module_source(kernels: &[Kernel], has_subgroups: bool) -> Source {
    let (mut source, mut slots) = (Source::default(), 1..);
    let mut turns = String::new();
    for extension in kernels.iter().flat_map(|kernel| &kernel.extensions) {
        source.code(format!("enable {extension};"));
    }
    for (kernel, suffix) in kernels.iter().zip(MEMBERS) {
        let mut own = kernel.source.clone();
        for (binding, slot) in kernel.io.buffers.iter().zip(&mut slots) {
            own.code(binding.declaration(slot));
        }
        match kernels.len() {
            1 => source.append(own),
            count => {
                turns += &format!(
                    "    if group % {count}u == {suffix}u {{ run_{suffix}(group / {count}u, thread); }}\n"
                );
                source.nest(suffix, own)
            }
        };
    }
    if !turns.is_empty() {
        source.code(format!("fn run(group: u32, thread: u32) {{\n{turns}}}"));
    }
    let has_teams = kernels.iter().any(|kernel| kernel.has_teams);
    (source.flag("SUBGROUPS", has_teams && has_subgroups))
        .int("THREADS", kernels[0].threads)
        .include(kiln_shaders::ENTRY);
    source
}
