//! Chooses what a model runs on.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use super::fit::{Fit, Wishes};
use crate::backend::cpu::{self, Cpu};
use crate::backend::gpu::{self, Adapter, Switches};
use crate::backend::{Backend, Capacity, Devices, Program, Weights};
use crate::error::{Error, Result};
use crate::progress::{Progress, Silent};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeviceChoice {
    /// The best real GPU, with the others of its kind if the model needs them, or else the CPU.
    Auto,
    Cpu,
    /// The adapters with these numbers in `kiln devices`, even software ones.
    Gpus(Vec<usize>),
}

impl FromStr for DeviceChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const MOST_GPUS: usize = 16;
        let index = |name: &str| match name.trim() {
            "gpu" => Some(0),
            name => name.strip_prefix("gpu:")?.parse().ok(),
        };
        match text {
            "auto" => Ok(Self::Auto),
            // `none` is llama.cpp's word.
            "cpu" | "none" => Ok(Self::Cpu),
            _ => (text.split(',').map(index).collect::<Option<Vec<_>>>())
                .filter(|indices| indices.len() <= MOST_GPUS)
                .map(Self::Gpus)
                .ok_or("use auto, cpu, gpu, gpu:N, or a list such as gpu:0,gpu:1"),
        }
    }
}

pub struct Device {
    cpu: cpu::Options,
    gpus: Vec<Adapter>,
    /// Whether the first GPU alone is used, if that holds the model.
    prefers_one: bool,
    pub wishes: Wishes,
    /// Makes what loading reports to, on the thread that loads.
    pub progress: fn() -> Box<dyn Progress>,
}

impl Device {
    pub fn open(choice: DeviceChoice, cpu: cpu::Options) -> Result<Self> {
        let is_auto = choice == DeviceChoice::Auto;
        Ok(Self {
            cpu,
            gpus: match choice {
                DeviceChoice::Cpu => Vec::new(),
                DeviceChoice::Auto => best_gpus(),
                DeviceChoice::Gpus(indices) => numbered_gpus(&indices)?,
            },
            prefers_one: is_auto,
            wishes: Wishes {
                fits: is_auto,
                ..Wishes::default()
            },
            progress: || Box::new(Silent),
        })
    }

    /// Sets the GPUs' tiers, and where they keep what they learn. The first time, that
    /// takes a short check.
    pub fn prepared(mut self, switches: Switches, folder: Option<&Path>) -> Result<Self> {
        let progress = (self.progress)();
        let prepare = |gpu: Adapter| gpu.remembering(folder).vetted(switches, Some(&*progress));
        self.gpus = self.gpus.into_iter().map(prepare).collect::<Result<_>>()?;
        Ok(self)
    }

    pub fn gpus(&self) -> &[Adapter] {
        &self.gpus
    }

    pub(super) fn fit<'a>(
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
            wishes: &self.wishes,
            program,
            capacity,
        };
        let may_use_one = self.prefers_one && self.gpus.len() > 1 && self.wishes.shares.is_empty();
        match may_use_one && on(&self.gpus[..1]).holds_everything() {
            true => on(&self.gpus[..1]),
            false => on(&self.gpus),
        }
    }

    /// Whether the GPUs, if there are any, have room for all that they are meant to run.
    pub(super) fn has_room(&self, program: &Program, capacity: &Capacity) -> bool {
        self.gpus.is_empty() || self.fit(program, capacity, &Silent).holds_everything()
    }

    pub(super) fn load(
        &self,
        program: &Program,
        weights: &Weights,
        capacity: &Capacity,
    ) -> Result<Box<dyn Backend>> {
        if self.gpus.is_empty() {
            return Ok(Box::new(Cpu::load(self.cpu, program, weights, capacity)?));
        }
        let progress = (self.progress)();
        if let Some(tuning) = &program.tuning
            && self.gpus.iter().all(|gpu| gpu.key() != tuning.adapter)
        {
            progress.notice(
                "The plan was tuned for another GPU, driver or version of Kiln, so its schedules \
                 are not used; `kiln compile --tune` tunes it again.",
            );
        }
        self.fit(program, capacity, &*progress).load(weights)
    }
}

/// The first real GPU. If that is a card, the other cards of the same API too: Windows lists each
/// under two.
fn best_gpus() -> Vec<Adapter> {
    let mut real = gpu::adapters();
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
    let all = gpu::adapters();
    let find = |&index: &usize| {
        all.get(index).cloned().ok_or_else(|| {
            Error::Device(match index {
                0 => "no GPU was found; install its driver, or use --device cpu".into(),
                _ => format!("there is no gpu:{index}; `kiln devices` lists the GPUs"),
            })
        })
    };
    indices.iter().map(find).collect()
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let gpus = self.gpus.iter().map(Adapter::info);
        let gpus: Vec<_> = gpus
            .map(|gpu| format!("{} on {}", gpu.name, gpu.api))
            .collect();
        match gpus.is_empty() {
            true => self.cpu.fmt(f),
            false => f.write_str(&gpus.join(" and ")),
        }
    }
}
