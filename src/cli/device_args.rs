//! The flags that say where a model runs, and at what sizes.

use kiln_ir::Bounds;

use super::cpu_args::CpuArgs;
use super::options::batch_size;
use super::{Failure, Outcome};
use crate::backend::{CacheType, CacheTypes};
use crate::compile::Compiled;
use crate::models;
use crate::runtime::{DEFAULT_BATCH, Device, DeviceChoice, Runtime, Sizes};

#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceArgs {
    /// auto, cpu, gpu or gpu:N; auto never takes a software GPU
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    #[command(flatten)]
    cpu: CpuArgs,
    /// The context in tokens; 0 is the trained length [default: that, up to 32768]
    #[arg(short, long, value_name = "N")]
    pub ctx_size: Option<usize>,
    /// The most tokens in one step (also -ub) [default: 512]
    #[arg(long, value_name = "N", value_parser = batch_size())]
    ubatch_size: Option<usize>,
    /// Lowers -ub, if it is smaller
    #[arg(short, long, value_name = "N", value_parser = batch_size())]
    batch_size: Option<usize>,
    /// Layers on the GPU (also -ngl): 0, all or auto
    #[arg(long, alias = "n-gpu-layers", value_name = "N", default_value = "auto")]
    #[arg(value_parser = gpu_layers, allow_negative_numbers = true)]
    gpu_layers: usize,
    /// Run each operation as a kernel of its own
    #[arg(long)]
    pub no_fuse: bool,
    /// How the cache stores keys (also -ctk): f16, q8_0 or q4_0
    #[arg(long, value_name = "TYPE", default_value = "f16")]
    cache_type_k: CacheType,
    /// How the cache stores values (also -ctv)
    #[arg(long, value_name = "TYPE", default_value = "f16")]
    cache_type_v: CacheType,
}

fn gpu_layers(text: &str) -> Result<usize, &'static str> {
    match text {
        "all" | "auto" | "-1" => Ok(usize::MAX),
        count => count.parse().map_err(|_| "use a number, all or auto"),
    }
}

impl DeviceArgs {
    pub fn threads(&self) -> usize {
        self.cpu.options().threads
    }

    pub fn insists_on_a_gpu(&self) -> bool {
        matches!(self.device, DeviceChoice::Gpu(_))
    }

    /// For one sequence, of which the last token of a step is sampled.
    pub fn sizes(&self) -> Sizes {
        let tokens = self.ubatch_size.unwrap_or(DEFAULT_BATCH);
        Sizes {
            context: self.ctx_size,
            longest: None,
            step: Bounds {
                tokens: tokens.min(self.batch_size.unwrap_or(tokens)),
                outputs: 1,
            },
            sequences: 1,
            pool: None,
            cache_types: CacheTypes {
                keys: self.cache_type_k,
                values: self.cache_type_v,
            },
        }
    }

    pub fn load(&self, model: &Compiled, sizes: &Sizes) -> Outcome<(Runtime, Device)> {
        let choice = if self.gpu_layers == 0 {
            DeviceChoice::Cpu
        } else {
            self.device
        };
        let (device, layers) = (
            Device::open(choice, self.cpu.options())?,
            models::layers(&model.metadata)?,
        );
        if matches!(device, Device::Gpu(_)) && self.gpu_layers < layers {
            return Err(Failure::Usage(format!(
                "the model's {layers} layers cannot be split between devices; use -ngl all or 0"
            )));
        }
        Ok((Runtime::load(model, &device, sizes)?, device))
    }
}
