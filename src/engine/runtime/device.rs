//! The processors that a model's graphs run on, opened once.

use std::fmt;

use kiln_base::progress::Progress;
use kiln_base::{Cause, Result};
use kiln_cpu::CpuDevice;

use super::gpus::Gpus;
use super::options::{DeviceChoice, DeviceOptions, PlacementOptions};

/// The CPU and any GPUs. All the graphs that are loaded here share their threads, their wgpu
/// devices, and the weights that they have in common.
pub struct DeviceSet {
    pub(super) cpu: CpuDevice,
    pub(super) gpus: Gpus,
    #[cfg_attr(
        not(feature = "gpu"),
        expect(dead_code, reason = "without GPUs there is nothing to place")
    )]
    pub(super) placement: PlacementOptions,
}

impl DeviceSet {
    /// Opens the devices. The first time that a GPU is used, this includes a short check of it.
    pub fn open(options: &DeviceOptions, progress: &dyn Progress) -> Result<Self> {
        let mut placement = options.placement.clone();
        let choice = match placement.gpu_layers {
            Some(0) => DeviceChoice::Cpu,
            _ => options.choice.clone(),
        };
        let is_open = placement.fits || !matches!(choice, DeviceChoice::Gpus(_));
        placement.fits = (is_open && placement.gpu_layers.is_none()) || placement.limit.is_some();
        let gpus = Gpus::open(choice, options, progress)?;
        let (shares, count) = (placement.shares.len(), gpus.names().len());
        if count > 0
            && placement
                .shares
                .iter()
                .skip(count)
                .any(|&share| share > 0.0)
        {
            return Err(Cause::TooManyShares {
                shares,
                gpus: count,
            }
            .into());
        }
        placement.shares.truncate(count);
        Ok(Self {
            cpu: CpuDevice::new(options.cpu),
            gpus,
            placement,
        })
    }

    pub fn cpu(options: kiln_cpu::CpuOptions) -> Self {
        Self {
            cpu: CpuDevice::new(options),
            gpus: Gpus::default(),
            placement: PlacementOptions::default(),
        }
    }

    #[cfg(feature = "gpu")]
    pub fn gpus(&self) -> &[kiln_gpu::GpuDevice] {
        &self.gpus.devices
    }
}

impl fmt::Display for DeviceSet {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.gpus.names() {
            gpus if gpus.is_empty() => self.cpu.options().fmt(f),
            gpus => f.write_str(&gpus.join(" and ")),
        }
    }
}
