//! The GPUs of a [`Device`]. `no_gpus.rs` stands in for this in a build without them.

use std::path::Path;

use kiln_backend::{Backend, Capacity, Program, Weights};
use kiln_base::progress::{Progress, Silent};
use kiln_base::{Cause, Error, Result};
use kiln_gpu::{Adapter, Switches};

use super::fit::Fit;
use super::split::Devices;
use super::{Device, DeviceChoice};

pub struct Gpus {
    adapters: Vec<Adapter>,
    /// Whether the first alone is used, if that holds the model.
    prefers_one: bool,
}

impl Gpus {
    pub fn open(choice: DeviceChoice) -> Result<Self> {
        Ok(Self {
            prefers_one: choice == DeviceChoice::Auto,
            adapters: match choice {
                DeviceChoice::Cpu => Vec::new(),
                DeviceChoice::Auto => best_gpus(),
                DeviceChoice::Gpus(indices) => numbered_gpus(&indices)?,
                DeviceChoice::External(external) => vec![Adapter::external(external)?],
            },
        })
    }

    pub fn names(&self) -> Vec<String> {
        let gpus = self.adapters.iter().map(Adapter::info);
        gpus.map(|gpu| format!("{} on {}", gpu.name, gpu.api))
            .collect()
    }
}

impl Device {
    /// Sets the GPUs' tiers, and where they keep what they learn. The first time, that
    /// takes a short check.
    pub fn prepared(mut self, switches: Switches, folder: Option<&Path>) -> Result<Self> {
        let progress = Some(&*self.progress);
        let prepare = |gpu: Adapter| gpu.with_cache(folder).vetted(switches, progress);
        let prepared = self.gpus.adapters.into_iter().map(prepare);
        self.gpus.adapters = prepared.collect::<Result<_>>()?;
        Ok(self)
    }

    pub fn gpus(&self) -> &[Adapter] {
        &self.gpus.adapters
    }

    fn fit<'a>(
        &'a self,
        program: &'a Program,
        capacity: &'a Capacity,
        progress: &'a dyn Progress,
    ) -> Fit<'a> {
        let on = |gpus| Fit {
            devices: Devices {
                cpu: self.cpu,
                gpus,
                progress,
            },
            options: &self.options,
            program,
            capacity,
        };
        let gpus = self.gpus();
        let may_use_one = self.gpus.prefers_one && gpus.len() > 1 && self.options.shares.is_empty();
        match may_use_one && on(&gpus[..1]).holds_everything() {
            true => on(&gpus[..1]),
            false => on(gpus),
        }
    }

    /// Whether the GPUs, if there are any, have room for all that they are meant to run.
    pub(super) fn has_room(&self, program: &Program, capacity: &Capacity) -> bool {
        self.gpus().is_empty() || self.fit(program, capacity, &Silent).holds_everything()
    }

    /// `None` if there are none.
    pub(super) fn load_on_gpus(
        &self,
        program: &Program,
        weights: &Weights,
        capacity: &Capacity,
    ) -> Option<Result<Box<dyn Backend>>> {
        self.gpus().first()?;
        if let Some(tuning) = &program.tuning
            && self.gpus().iter().all(|gpu| gpu.key() != tuning.adapter)
        {
            self.progress.warn(&Cause::TunedElsewhere);
        }
        Some(self.fit(program, capacity, &*self.progress).load(weights))
    }
}

/// The first real GPU. If that is a card, the other cards of the same API too: Windows lists each
/// under two.
fn best_gpus() -> Vec<Adapter> {
    let mut real = kiln_gpu::adapters();
    real.retain(|gpu| !gpu.info().is_software);
    let Some(first) = real.first().map(Adapter::info) else {
        return real;
    };
    for gpu in real.split_off(1) {
        let is_new = !real.iter().any(|other| other.shares_memory_with(&gpu));
        if is_new && gpu.is_discrete() && gpu.info().api == first.api {
            real.push(gpu);
        }
    }
    real
}

fn numbered_gpus(indices: &[usize]) -> Result<Vec<Adapter>> {
    let all = kiln_gpu::adapters();
    let find = |&index: &usize| {
        all.get(index).cloned().ok_or_else(|| match index {
            0 => Cause::NoGpu.into(),
            _ => Error::Device(format!(
                "there is no gpu:{index}; `kiln devices` lists the GPUs"
            )),
        })
    };
    indices.iter().map(find).collect()
}
