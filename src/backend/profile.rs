//! Where the time of a step goes.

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
