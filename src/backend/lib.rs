//! What runs a compiled graph: the CPU, or a GPU.
//!
//! This crate is a part of `kiln-llm`, which pins its exact version. It is not an API of its own.

pub mod conformance;
mod footprint;
mod inputs;
mod profile;
mod program;
mod segment;

mod state;

mod weights;

use kiln_base::{Cause, Result};
use kiln_ir::{Bounds, Step};

pub use footprint::Footprint;
pub use inputs::HostInput;
pub use profile::{Peak, Timing};
pub use program::{Capacity, Program, Schedules, Tuning};
pub use segment::{DeviceId, Placement, Segment};
pub use state::{CacheType, CacheTypes, Place};
pub use weights::{Stored, Strips, TensorData, Tensors, Weights};

pub trait Backend: Send {
    /// The largest step that it takes: what was asked for, or less if the device has to.
    fn bounds(&self) -> Bounds;

    /// Runs a step that is within the capacity, and returns the result's row for each output.
    fn run(&mut self, step: &Step) -> Result<&[f32]>;

    /// Runs a step of which only the `count` highest numbers of each row are needed. A backend
    /// that gains nothing from that returns whole rows.
    fn run_best(&mut self, step: &Step, _count: usize) -> Result<Scores<'_>> {
        self.run(step).map(Scores::All)
    }

    /// The whole rows of the last step, however that was run.
    fn rows(&mut self) -> Result<&[f32]>;

    /// Appends the bytes of a place that a step has written, in the backend's own layout.
    fn save(&mut self, place: Place, out: &mut Vec<u8>) -> Result<()>;

    /// Takes from the front of `bytes` what [`Self::save`] gave under the same
    /// [`Self::state_layout`], for any place of that kind.
    fn restore(&mut self, place: Place, bytes: &mut &[u8]) -> Result<()>;

    /// Between two slots, or two pages of one group.
    fn copy(&mut self, from: Place, to: Place) -> Result<()> {
        let mut bytes = Vec::new();
        self.save(from, &mut bytes)?;
        self.restore(to, &mut &bytes[..])
    }

    /// Backends of one model that give the same name here can restore each other's state.
    fn state_layout(&self) -> String;

    /// Why it will be slower than it could be, and what to do.
    fn warning(&self) -> Option<Cause> {
        None
    }

    fn counters(&self) -> Option<Counters> {
        None
    }

    /// Measures each device's limits, and times every kernel from now on.
    fn start_profile(&mut self) -> Result<Vec<Peak>> {
        Ok(Vec::new())
    }

    /// The kernels that have run since the last call.
    fn take_timings(&mut self) -> Vec<Timing> {
        Vec::new()
    }
}

/// What a step gives for its outputs, one after another.
#[derive(Clone, Copy, Debug)]
pub enum Scores<'a> {
    All(&'a [f32]),
    /// Equally many for each output, highest first; of equals, the lower token first. A NaN counts
    /// as higher than any number.
    Best(&'a [Scored]),
}

impl<'a> Scores<'a> {
    /// Of a step that asked for whole rows.
    pub fn all(self) -> &'a [f32] {
        match self {
            Self::All(rows) => rows,
            Self::Best(_) => unreachable!("whole rows were asked for"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Scored {
    pub token: u32,
    pub logit: f32,
}

/// A GPU, as `kiln devices` shows it.
#[derive(Clone, Debug, serde::Serialize)]
pub struct AdapterInfo {
    pub name: String,
    /// `vulkan`, `metal` or `dx12`.
    pub api: String,
    pub driver: String,
    /// `discrete`, `integrated`, `virtual`, `other` or `software`.
    pub kind: String,
    pub is_software: bool,
    /// The optional features that it has, whether or not a kernel uses them.
    pub features: Vec<&'static str>,
    /// The names, as in `--gpu-features`, of those that kernels use.
    pub tiers: Vec<&'static str>,
    pub max_binding_bytes: u64,
    pub free_bytes: Option<usize>,
}

/// What a GPU backend has done since it was loaded, counted as it happened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub dispatches: u64,
    pub submits: u64,
    /// The submissions whose commands were recorded while the last one ran.
    pub recorded_ahead: u64,
    pub readback_bytes: u64,
    /// The host's weights that came to the device during steps.
    pub streamed_bytes: u64,
    pub weight_bytes: u64,
}
