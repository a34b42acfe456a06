//! Turns kernels into modules and dispatches.
//!
//! In decode, the gap between two dispatches costs more than a small kernel does. So consecutive
//! small kernels that do not depend on each other, such as the norms of Q and K, are merged into
//! one module, with their workgroups interleaved.

use std::fmt::Display;

use super::kernel::{Binding, KernelBuilder};
use super::{Lowering, ScheduleChoice};
use crate::blueprint::{Candidate, Dispatch, GridFn, Launch, ShaderModule, StepExtent, TuningKey};
use crate::wgsl::WgslSource;

/// The suffixes that tell the kernels' declarations apart in a merged module.
const KERNEL_SUFFIXES: [&str; 4] = ["0", "1", "2", "3"];

/// A kernel that has not been emitted yet, because the next ones may be merged with it.
pub struct PendingKernel {
    kernel: KernelBuilder,
    grid: GridFn,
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
        if let ScheduleChoice::Tuned(schedules) = self.choice {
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
        kernel: KernelBuilder,
        grid: impl Fn(&StepExtent) -> Launch + Send + 'static,
    ) {
        self.flush();
        self.dispatch_mergeable(kernel, Box::new(grid));
        self.flush();
    }

    /// Like [`Self::dispatch`], but the kernel may be merged with its neighbours. It must therefore
    /// be valid in every step, and on a larger grid than it asks for.
    pub(super) fn dispatch_mergeable(&mut self, mut kernel: KernelBuilder, grid: GridFn) {
        if !kernel.io.vectors.is_empty() {
            kernel.io.buffers.push(Binding {
                buffer: self.buffers.vectors(&kernel.io.vectors),
                name: "params".into(),
                element: "vec4f",
                is_written: false,
            });
        }
        if !self.can_merge(&kernel) {
            self.flush();
        }
        let node = self.node;
        self.pending.push(PendingKernel { kernel, grid, node });
    }

    fn can_merge(&self, kernel: &KernelBuilder) -> bool {
        let others = || self.pending.iter().map(|pending| &pending.kernel);
        let bound = || others().flat_map(|other| &other.io.buffers);
        let clashes = |own: &Binding| {
            bound().any(|other| other.buffer == own.buffer && (other.is_written || own.is_written))
        };
        self.pending.len() < KERNEL_SUFFIXES.len()
            && others().all(|other| other.threads == kernel.threads)
            && bound().count() + kernel.io.buffers.len() <= self.target.storage_buffers
            && !kernel.io.buffers.iter().any(clashes)
    }

    /// Emits the pending kernels as one dispatch.
    pub(super) fn flush(&mut self) {
        let pending = std::mem::take(&mut self.pending);
        let Some(node) = pending.last().map(|last| last.node) else {
            return;
        };
        let mut demand = self.demand[node];
        (pending.iter()).for_each(|it| demand.add(self.demand[it.node]));
        let (kernels, grids): (Vec<_>, Vec<_>) =
            pending.into_iter().map(|w| (w.kernel, w.grid)).unzip();
        let bindings = || kernels.iter().flat_map(|kernel| &kernel.io.buffers);
        let source = module_source(&kernels, self.target.subgroups);
        let module = *self.module_of.entry(source).or_insert_with_key(|source| {
            let names: Vec<_> = kernels.iter().map(|kernel| &kernel.name[..]).collect();
            self.modules.push(ShaderModule {
                name: names.join("+"),
                source: source.clone(),
                writes: bindings().map(|binding| binding.is_written).collect(),
            });
            self.modules.len() - 1
        });
        self.dispatches.push(Dispatch {
            module,
            node,
            demand,
            candidate: self.candidate,
            buffers: bindings().map(|binding| binding.buffer).collect(),
            grid: interleaved(grids),
        });
    }
}

fn interleaved(mut grids: Vec<GridFn>) -> GridFn {
    if grids.len() == 1 {
        return grids.remove(0);
    }
    Box::new(move |step| {
        let largest = grids.iter().map(|grid| grid(step).workgroups).max();
        Launch::light(grids.len() * largest.unwrap_or(0))
    })
}

fn module_source(kernels: &[KernelBuilder], subgroups: Option<usize>) -> WgslSource {
    let threads = kernels[0].threads;
    let (mut source, mut slots) = (WgslSource::default(), 1..);
    let mut calls = String::new();
    for extension in kernels.iter().flat_map(|kernel| &kernel.extensions) {
        source.code(format!("enable {extension};"));
    }
    for (kernel, suffix) in kernels.iter().zip(KERNEL_SUFFIXES) {
        let mut own = kernel.source.clone();
        if let Some(width) = kernel.reduce_width {
            (own.flag(
                "WITHIN_SUBGROUPS",
                subgroups.is_some_and(|size| width <= size),
            ))
            .int("REDUCE_STEPS", width.ilog2() as usize)
            .include(kiln_shaders::REDUCE);
        }
        for (binding, slot) in kernel.io.buffers.iter().zip(&mut slots) {
            own.code(binding.declaration(slot));
        }
        match kernels.len() {
            1 => source.append(own),
            count => {
                calls += &format!(
                    "    if group % {count}u == {suffix}u {{ \
                     run_{suffix}(group / {count}u, thread); }}\n"
                );
                source.nest(suffix, own)
            }
        };
    }
    if !calls.is_empty() {
        source.code(format!("fn run(group: u32, thread: u32) {{\n{calls}}}"));
    }
    let uses_subgroups = kernels.iter().any(|kernel| kernel.uses_subgroups);
    (source.flag("SUBGROUPS", uses_subgroups && subgroups.is_some()))
        .int("SHUFFLE_WIDTH", subgroups.unwrap_or(1).min(threads))
        .int("THREADS", threads)
        .include(kiln_shaders::HALF)
        .include(kiln_shaders::ENTRY);
    source
}
