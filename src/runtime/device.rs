//! Chooses what a model runs on.

use std::fmt;
use std::str::FromStr;

use crate::backend::cpu::{self, Cpu};
use crate::backend::gpu::{self, Adapter, Gpu};
use crate::backend::{Backend, Capacity, Program, Weights};
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceChoice {
    /// The best real GPU, or else the CPU.
    Auto,
    Cpu,
    /// The adapter with this number in `kiln devices`, even a software one.
    Gpu(usize),
}

impl FromStr for DeviceChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Ok(Self::Auto),
            // `none` is llama.cpp's word.
            "cpu" | "none" => Ok(Self::Cpu),
            "gpu" => Ok(Self::Gpu(0)),
            _ => (text
                .strip_prefix("gpu:")
                .and_then(|index| index.parse().ok()))
            .map(Self::Gpu)
            .ok_or("use auto, cpu, gpu or gpu:N"),
        }
    }
}

pub enum Device {
    Cpu(cpu::Options),
    Gpu(Box<Adapter>),
}

impl Device {
    pub fn open(choice: DeviceChoice, cpu: cpu::Options) -> Result<Self> {
        let cpu = || Self::Cpu(cpu);
        let on = |adapter| Self::Gpu(Box::new(adapter));
        match choice {
            DeviceChoice::Cpu => Ok(cpu()),
            DeviceChoice::Auto => {
                let real = gpu::adapters().into_iter().find(|a| !a.info().is_software);
                Ok(real.map_or_else(cpu, on))
            }
            DeviceChoice::Gpu(index) => {
                gpu::adapters()
                    .into_iter()
                    .nth(index)
                    .map(on)
                    .ok_or_else(|| {
                        Error::Device(match index {
                            0 => "no GPU was found; install its driver, or use --device cpu".into(),
                            _ => format!("there is no gpu:{index}; `kiln devices` lists the GPUs"),
                        })
                    })
            }
        }
    }

    pub(super) fn load(
        &self,
        program: &Program,
        weights: &Weights,
        capacity: &Capacity,
    ) -> Result<Box<dyn Backend>> {
        Ok(match self {
            Self::Cpu(options) => Box::new(Cpu::load(*options, program, weights, capacity)?),
            Self::Gpu(adapter) => Box::new(Gpu::load(adapter, program, weights, capacity)?),
        })
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cpu(options) => options.fmt(f),
            Self::Gpu(adapter) => write!(f, "{} on {}", adapter.info().name, adapter.info().api),
        }
    }
}
