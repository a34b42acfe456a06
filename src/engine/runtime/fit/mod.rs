//! Puts as much of a model on the GPUs as the user wants, or as they hold.

#[cfg(test)]
mod tests;

use kiln_backend::{Backend, Capacity, DeviceId, Placement, Program, Weights};
use kiln_base::system::free_memory;
use kiln_base::{Error, Result};
use kiln_cpu::Cpu;
use kiln_gpu::{Adapter, Gpu, GpuLoadOptions};

use super::PlacementOptions;
use super::split::{Devices, Shares as _, Split};
use crate::compile::{CpuOffload, Layers, Shares};

/// Left free for the desktop, and for what the driver allocates itself.
const MARGIN: usize = 1 << 30;
/// After this many allocations have failed, the GPU is given up.
const MOST_FAILURES: usize = 4;

pub struct Fit<'a> {
    pub devices: Devices<'a>,
    pub options: &'a PlacementOptions,
    pub program: &'a Program,
    pub capacity: &'a Capacity,
}

impl Fit<'_> {
    /// The bytes that each GPU may be given.
    fn budgets(&self) -> Vec<usize> {
        let gpus = self.devices.gpus;
        let budget = |gpu: &Adapter| {
            // Memory that is the processor's too is counted once, as is a GPU that is named twice.
            let host = free_memory().filter(|_| !gpu.is_discrete());
            let free = gpu.free_bytes().into_iter().chain(host).min();
            let sharers = gpus.iter().filter(|other| other.shares_memory_with(gpu));
            let free = free.map(|free| free.saturating_sub(MARGIN) / sharers.count());
            (free.into_iter().chain(self.options.limit).min()).unwrap_or(usize::MAX)
        };
        gpus.iter().map(budget).collect()
    }

    /// What is on the CPU even if the GPUs have room.
    fn least(&self, layers: &Layers) -> CpuOffload {
        CpuOffload {
            tables: false,
            experts: self.options.cpu_experts,
            layers: match self.options.gpu_layers {
                Some(0) => layers.count + 1,
                wanted => layers.count.saturating_sub(wanted.unwrap_or(usize::MAX)),
            },
        }
    }

    fn place(
        &self,
        layers: &Layers,
        offload: CpuOffload,
        budgets: &[usize],
        streams: bool,
    ) -> Placement {
        let room: Vec<_> = budgets.iter().map(|&bytes| bytes.max(1) as f64).collect();
        let (shares, given) = match &self.options.shares[..] {
            [] => (Shares::Bytes(&room), &room[..]),
            shares => (Shares::Layers(shares), shares),
        };
        // The first of those with the largest share.
        let host = (0..given.len())
            .rev()
            .max_by(|&a, &b| given[a].total_cmp(&given[b]));
        let host = host.filter(|_| streams && !self.options.never_streams);
        layers.place(offload, shares, self.capacity, host)
    }

    fn needs(&self, placement: &Placement) -> Result<Vec<usize>> {
        let need = |gpu| {
            placement.footprint(
                DeviceId::Gpu(gpu),
                self.devices,
                self.program,
                self.capacity,
            )
        };
        (0..self.devices.gpus.len())
            .map(|gpu| Ok(need(gpu)?.total()))
            .collect()
    }

    fn is_within(&self, placement: &Placement, budgets: &[usize]) -> bool {
        let within = |needs: Vec<usize>| needs.iter().zip(budgets).all(|(need, most)| need <= most);
        self.needs(placement).is_ok_and(within)
    }

    /// Whether nothing more than the user asked for has to go to the CPU.
    pub fn holds_everything(&self) -> bool {
        let (layers, budgets) = (Layers::of(self.program), self.budgets());
        self.is_within(
            &self.place(&layers, self.least(&layers), &budgets, true),
            &budgets,
        )
    }

    /// The most that is within `budgets`, or what the user insists on.
    fn choose(&self, layers: &Layers, budgets: &[usize]) -> Placement {
        let offloads = layers.offloads(self.least(layers));
        let first = self.place(layers, offloads[0], budgets, true);
        if !self.options.fits || self.is_within(&first, budgets) {
            return first;
        }
        let search = |streams| {
            let place = |offload| self.place(layers, offload, budgets, streams);
            let index =
                offloads.partition_point(|&offload| !self.is_within(&place(offload), budgets));
            place(offloads[index.min(offloads.len() - 1)])
        };
        // Room for streamed weights is worth some experts, but not a layer's attention.
        let (streaming, plain) = (search(true), search(false));
        match layers.on_gpus(&plain) > layers.on_gpus(&streaming) {
            true => plain,
            false => streaming,
        }
    }

    pub fn load(&self, weights: &Weights) -> Result<Box<dyn Backend>> {
        self.load_with(|placement| self.backend(placement, weights))
    }

    /// A driver's budget is only a promise, so a failure is tried again with less.
    fn load_with<T>(&self, mut load: impl FnMut(&Placement) -> Result<T>) -> Result<T> {
        let (layers, mut budgets) = (Layers::of(self.program), self.budgets());
        for failures in 1.. {
            let placement = self.choose(&layers, &budgets);
            let uses_gpu = placement
                .devices
                .iter()
                .any(|&device| device != DeviceId::Cpu);
            match load(&placement) {
                Ok(loaded) => return self.report(&layers, &placement).map(|()| loaded),
                Err(Error::Setting(cause))
                    if cause.exhausted_gpu().is_some() && self.options.fits && uses_gpu =>
                {
                    (self.devices.progress).notice(&format!("{cause}. Trying with less on it."));
                    let needs = self.needs(&placement)?.into_iter().zip(self.devices.gpus);
                    for (budget, (need, gpu)) in budgets.iter_mut().zip(needs) {
                        if failures >= MOST_FAILURES {
                            *budget = 0;
                        } else if cause.exhausted_gpu() == Some(&gpu.name()) {
                            *budget = need / 4 * 3;
                        }
                    }
                }
                Err(error) => return Err(error),
            }
        }
        unreachable!("with no budget left, no GPU is used")
    }

    fn backend(&self, placement: &Placement, weights: &Weights) -> Result<Box<dyn Backend>> {
        let Self {
            devices,
            program,
            capacity,
            ..
        } = *self;
        let options = GpuLoadOptions {
            progress: devices.progress,
            ..GpuLoadOptions::default()
        };
        Ok(match placement.segments(&program.graph, true)[..] {
            [ref only] if !placement.streamed.contains(&true) => match only.device {
                DeviceId::Cpu => Box::new(Cpu::load(devices.cpu, program, weights, capacity)?),
                DeviceId::Gpu(index) => Box::new(Gpu::load(
                    &devices.gpus[index],
                    program,
                    weights,
                    capacity,
                    options,
                )?),
            },
            _ => Box::new(Split::load(placement, devices, program, weights, capacity)?),
        })
    }

    fn report(&self, layers: &Layers, placement: &Placement) -> Result<()> {
        // With one GPU that was named and no more said, nothing was decided.
        if self.devices.gpus.len() == 1 && *self.options == PlacementOptions::default() {
            return Ok(());
        }
        let gpus = self.devices.gpus.iter().enumerate();
        let gpus = gpus.map(|(index, gpu)| (DeviceId::Gpu(index), gpu.name()));
        for (device, name) in gpus.chain([(DeviceId::Cpu, "CPU".into())]) {
            let bytes = placement.footprint(device, self.devices, self.program, self.capacity)?;
            let what = match layers.describe(placement, device) {
                what if !what.is_empty() => what,
                _ if bytes.total() > 0 => "streamed weights alone".into(),
                _ => continue,
            };
            self.devices
                .progress
                .notice(&format!("{name}: {what} ({bytes})"));
        }
        if placement.streamed.contains(&true) {
            let tokens = placement.long_step;
            (self.devices.progress).notice(&format!(
                "Steps of {tokens} tokens or more stream the CPU's weights to the GPU."
            ));
        }
        Ok(())
    }
}
