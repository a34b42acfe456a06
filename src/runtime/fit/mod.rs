//! Puts as much of a model on the GPUs as the user wants, or as they hold.

#[cfg(test)]
mod tests;

use super::Wishes;
use crate::backend::cpu::{Cpu, free_memory};
use crate::backend::gpu::{Adapter, Duty, Gpu};
use crate::backend::{Backend, Capacity, Devices, Placement, Program, Seat, Split, Weights};
use crate::compile::{Layers, Retreat, Shares};
use crate::error::{Error, Result};

/// Left free for the desktop, and for what the driver allocates itself.
const MARGIN: usize = 1 << 30;
/// After this many allocations have failed, the GPU is given up.
const MOST_FAILURES: usize = 4;

pub struct Fit<'a> {
    pub devices: Devices<'a>,
    pub wishes: &'a Wishes,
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
            (free.into_iter().chain(self.wishes.limit).min()).unwrap_or(usize::MAX)
        };
        gpus.iter().map(budget).collect()
    }

    /// What is on the CPU even if the GPUs have room.
    fn least(&self, layers: &Layers) -> Retreat {
        Retreat {
            tables: false,
            experts: self.wishes.cpu_experts,
            layers: match self.wishes.gpu_layers {
                Some(0) => layers.count + 1,
                wanted => layers.count.saturating_sub(wanted.unwrap_or(usize::MAX)),
            },
        }
    }

    fn place(
        &self,
        layers: &Layers,
        retreat: Retreat,
        budgets: &[usize],
        streams: bool,
    ) -> Placement {
        let room: Vec<_> = budgets.iter().map(|&bytes| bytes.max(1) as f64).collect();
        let (shares, given) = match &self.wishes.shares[..] {
            [] => (Shares::Bytes(&room), &room[..]),
            shares => (Shares::Layers(shares), shares),
        };
        // The first of those with the largest share.
        let host = (0..given.len())
            .rev()
            .max_by(|&a, &b| given[a].total_cmp(&given[b]));
        let host = host.filter(|_| streams && !self.wishes.never_streams);
        layers.place(retreat, shares, self.capacity, host)
    }

    fn needs(&self, placement: &Placement) -> Result<Vec<usize>> {
        let need =
            |gpu| placement.footprint(Seat::Gpu(gpu), self.devices, self.program, self.capacity);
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
        let retreats = layers.retreats(self.least(layers));
        let first = self.place(layers, retreats[0], budgets, true);
        if !self.wishes.fits || self.is_within(&first, budgets) {
            return first;
        }
        let search = |streams| {
            let place = |retreat| self.place(layers, retreat, budgets, streams);
            let index =
                retreats.partition_point(|&retreat| !self.is_within(&place(retreat), budgets));
            place(retreats[index.min(retreats.len() - 1)])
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
            let uses_gpu = placement.seats.iter().any(|&seat| seat != Seat::Cpu);
            match load(&placement) {
                Ok(loaded) => return self.report(&layers, &placement).map(|()| loaded),
                Err(Error::GpuFull(cause)) if self.wishes.fits && uses_gpu => {
                    let cause = cause.split("; ").next().unwrap_or_default();
                    (self.devices.progress).notice(&format!("{cause}. Trying with less on it."));
                    let needs = self.needs(&placement)?.into_iter().zip(self.devices.gpus);
                    for (budget, (need, gpu)) in budgets.iter_mut().zip(needs) {
                        if failures >= MOST_FAILURES {
                            *budget = 0;
                        } else if cause.starts_with(&gpu.name()) {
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
        let duty = Duty {
            progress: devices.progress,
            ..Duty::default()
        };
        Ok(match placement.segments(&program.graph, true)[..] {
            [ref only] if !placement.guests.contains(&true) => match only.seat {
                Seat::Cpu => Box::new(Cpu::load(devices.cpu, program, weights, capacity)?),
                Seat::Gpu(index) => Box::new(Gpu::load(
                    &devices.gpus[index],
                    program,
                    weights,
                    capacity,
                    duty,
                )?),
            },
            _ => Box::new(Split::load(placement, devices, program, weights, capacity)?),
        })
    }

    fn report(&self, layers: &Layers, placement: &Placement) -> Result<()> {
        // With one GPU that was named and no more said, nothing was decided.
        if self.devices.gpus.len() == 1 && *self.wishes == Wishes::default() {
            return Ok(());
        }
        let gpus = self.devices.gpus.iter().enumerate();
        let gpus = gpus.map(|(index, gpu)| (Seat::Gpu(index), gpu.name()));
        for (seat, name) in gpus.chain([(Seat::Cpu, "CPU".into())]) {
            let bytes = placement.footprint(seat, self.devices, self.program, self.capacity)?;
            let what = match layers.describe(placement, seat) {
                what if !what.is_empty() => what,
                _ if bytes.total() > 0 => "streamed weights alone".into(),
                _ => continue,
            };
            self.devices
                .progress
                .notice(&format!("{name}: {what} ({bytes})"));
        }
        if placement.guests.contains(&true) {
            let tokens = placement.long_step;
            (self.devices.progress).notice(&format!(
                "Steps of {tokens} tokens or more stream the CPU's weights to the GPU."
            ));
        }
        Ok(())
    }
}
