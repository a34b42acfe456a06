//! Chooses what a model runs on.

use std::fmt;
use std::rc::Rc;
use std::str::FromStr;

use kiln_backend::{Backend, Capacity, Program, Weights};
use kiln_base::Result;
use kiln_base::progress::{Progress, Silent};
use kiln_cpu::Cpu;

use super::gpus::Gpus;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeviceChoice {
    /// The best real GPU, with the others of its kind if the model needs them, or else the CPU.
    Auto,
    Cpu,
    /// The adapters with these numbers in `kiln devices`, even software ones.
    Gpus(Vec<usize>),
    /// One that the program around Kiln has opened.
    #[cfg(feature = "gpu")]
    External(kiln_gpu::ExternalDevice),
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

/// The user's say in the placement.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PlacementOptions {
    /// So many of the last layers go to the GPUs, whatever their memory.
    pub gpu_layers: Option<usize>,
    /// So many of the first layers have their experts on the CPU.
    pub cpu_experts: usize,
    /// Each GPU's share of the layers. If empty, they share by their free memory.
    pub shares: Vec<f64>,
    /// Whether what does not fit goes to the CPU. Otherwise it is an error.
    pub fits: bool,
    /// The most bytes on each GPU.
    pub limit: Option<usize>,
    /// A long prompt does not bring the CPU's weights to the GPU.
    pub never_streams: bool,
}

pub struct Device {
    pub(super) cpu: kiln_cpu::CpuOptions,
    pub(super) gpus: Gpus,
    pub options: PlacementOptions,
    pub progress: Rc<dyn Progress>,
}

impl Device {
    pub fn open(choice: DeviceChoice, cpu: kiln_cpu::CpuOptions) -> Result<Self> {
        Ok(Self {
            cpu,
            options: PlacementOptions {
                fits: !matches!(choice, DeviceChoice::Gpus(_)),
                ..PlacementOptions::default()
            },
            gpus: Gpus::open(choice)?,
            progress: Rc::new(Silent),
        })
    }

    pub fn gpu_count(&self) -> usize {
        self.gpus.names().len()
    }

    pub(super) fn load(
        &self,
        program: &Program,
        weights: &Weights,
        capacity: &Capacity,
    ) -> Result<Box<dyn Backend>> {
        let on_cpu = || Ok(Box::new(Cpu::load(self.cpu, program, weights, capacity)?) as _);
        (self.load_on_gpus(program, weights, capacity)).unwrap_or_else(on_cpu)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.gpus.names() {
            gpus if gpus.is_empty() => self.cpu.fmt(f),
            gpus => f.write_str(&gpus.join(" and ")),
        }
    }
}
