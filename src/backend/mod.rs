//! What runs a compiled graph: the CPU, or a GPU.

pub mod cpu;
pub mod gpu;
mod inputs;
mod profile;
mod program;
mod state;
#[cfg(test)]
mod tests;
mod weights;

use kiln_ir::{Bounds, Step};

pub use profile::{Peak, Timing};
pub use program::{Capacity, Program};
pub use state::{CacheType, CacheTypes, Place};
pub use weights::{Tensors, Weights};

use crate::error::{Error, Result};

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
    fn rows(&mut self) -> Result<&[f32]> {
        Err(Error::Unsupported("PENDING".into()))
    }

    /// Appends the bytes of a place that a step has written, in the backend's own layout.
    fn save(&mut self, _place: Place, _out: &mut Vec<u8>) -> Result<()> {
        Err(Error::Unsupported("PENDING".into()))
    }

    /// Takes from the front of `bytes` what [`Self::save`] gave under the same
    /// [`Self::state_layout`], for any place of that kind.
    fn restore(&mut self, _place: Place, _bytes: &mut &[u8]) -> Result<()> {
        Err(Error::Unsupported("PENDING".into()))
    }

    /// Between two slots, or two pages of one group.
    fn copy(&mut self, from: Place, to: Place) -> Result<()> {
        let mut bytes = Vec::new();
        self.save(from, &mut bytes)?;
        self.restore(to, &mut &bytes[..])
    }

    /// Backends of one model that give the same name here can restore each other's state.
    fn state_layout(&self) -> String {
        "PENDING".into()
    }

    fn counters(&self) -> Option<Counters> {
        None
    }

    /// Measures each device's limits, and times every kernel from now on.
    fn start_profile(&mut self) -> Result<Vec<Peak>> {
        Err(Error::Unsupported("PENDING".into()))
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

#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Scored {
    pub token: u32,
    pub logit: f32,
}

/// What a GPU backend has done since it was loaded, counted as it happened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub dispatches: u64,
    pub submits: u64,
    pub readback_bytes: u64,
    pub weight_bytes: u64,
}
