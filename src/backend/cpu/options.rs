//! What a caller may choose about the CPU backend.

use std::fmt;

use super::Tier;

#[derive(Clone, Copy)]
pub struct Options {
    pub tier: Tier,
    pub threads: usize,
}

impl Options {
    /// This follows the process's affinity and its container's quota.
    pub fn default_threads() -> usize {
        std::thread::available_parallelism().map_or(1, usize::from)
    }

    pub fn with_threads(threads: usize) -> Self {
        let tier = Tier::available()[0];
        Self { tier, threads }
    }
}

impl fmt::Display for Options {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.threads {
            1 => write!(f, "CPU ({}, 1 thread)", self.tier.name()),
            threads => write!(f, "CPU ({}, {threads} threads)", self.tier.name()),
        }
    }
}
