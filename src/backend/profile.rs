//! What a backend reports about its device, and about where the time of a step goes.

use std::time::Duration;

/// One run of one kernel.
#[derive(Clone, Debug)]
pub struct Timing {
    /// Layers of one shape give their kernels the same name.
    pub kernel: String,
    /// Which of the backend's [`Peak`]s is its device's.
    pub device: usize,
    /// Since profiling began.
    pub start: Duration,
    pub duration: Duration,
    /// The least that it has to read from memory: weights and cache.
    pub bytes: u64,
    pub multiply_adds: u64,
}

/// The most that a device was measured to do in a second.
#[derive(Clone, Debug)]
pub struct Peak {
    pub device: String,
    pub bytes: f64,
    pub multiply_adds: f64,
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
    /// The names of the tiers that kernels use.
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
