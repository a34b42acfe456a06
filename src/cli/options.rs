//! The arguments that several commands share.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;
use kiln_ir::Bounds;

use super::progress::Bars;
use super::{Failure, Outcome};
use crate::backend::cpu::Tier;
use crate::compile::Compiled;
use crate::gguf::{Gguf, Metadata};
use crate::plan::{self, Plan};
use crate::runtime::{DEFAULT_BATCH, Device, DeviceChoice, Runtime, Sizes};
use crate::store::Presets;
use crate::text::Tokenizer;
use crate::{models, store};

/// Parses a whole number from `least` to `most`.
pub fn between(least: u64, most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..=most)
}

pub fn batch_size() -> RangedU64ValueParser<usize> {
    between(1, 1 << 16)
}

#[derive(clap::Args)]
pub struct ModelArg {
    /// A GGUF file, a plan, a safetensors folder, owner/repo[:QUANT] on Hugging Face, or Ollama's name:tag
    #[arg(value_name = "MODEL")]
    positional: Option<OsString>,
    /// The same as MODEL
    #[arg(short, long, value_name = "MODEL", conflicts_with = "hf_repo")]
    model: Option<OsString>,
    /// A model on Hugging Face, even if a file has that name (also -hf)
    #[arg(long, value_name = "OWNER/REPO")]
    hf_repo: Option<OsString>,
}

impl ModelArg {
    /// A second model, from a flag of its own.
    pub fn named(name: &OsString) -> Self {
        Self {
            positional: Some(name.clone()),
            model: None,
            hf_repo: None,
        }
    }

    /// With `-m` or `-hf`, the first positional argument is not the model.
    pub fn take_spare(&mut self) -> Option<OsString> {
        let is_named = self.model.is_some() || self.hf_repo.is_some();
        self.positional.take_if(|_| is_named)
    }

    /// Downloads or converts the model if need be.
    pub fn path(&self) -> Outcome<PathBuf> {
        let from_hub = self.hf_repo.is_some();
        Ok(store::resolve(self.name()?, from_hub, &Bars::default())?)
    }

    pub fn presets(&self) -> Outcome<Presets> {
        let presets = store::presets(self.name()?, self.hf_repo.is_some())?;
        if let Some(warning) = presets.warning() {
            note!("warning: {warning}");
        }
        Ok(presets)
    }

    fn name(&self) -> Outcome<&OsStr> {
        match (&self.positional, &self.model, &self.hf_repo) {
            (Some(name), None, None) | (None, Some(name), None) | (None, None, Some(name)) => {
                Ok(name)
            }
            _ => Err(Failure::Usage(
                "give one model: a file, a folder or owner/repo".into(),
            )),
        }
    }

    pub fn metadata(&self) -> Outcome<Metadata> {
        let path = self.path()?;
        Ok(match plan::is_plan(&path) {
            true => Plan::open(&path)?.model.metadata,
            false => Gguf::open(&path)?.metadata,
        })
    }

    pub fn compile(&self, fuse: bool) -> Outcome<Compiled> {
        let path = self.path()?;
        if !plan::is_plan(&path) {
            return Ok(Compiled::new(Gguf::open(&path)?, fuse)?);
        }
        let Plan {
            mut model,
            was_rebuilt,
            ..
        } = Plan::open(&path)?;
        if model.fuse && !fuse {
            (model.program, model.fuse) =
                (crate::compile::schedule(&model.portable, false)?, false);
        } else if was_rebuilt {
            note!("The plan is from another version of Kiln, so its kernels were scheduled again.");
        }
        Ok(model)
    }
}

#[derive(clap::Args)]
pub struct TokenizerArgs {
    /// Split text as this `tokenizer.ggml.pre` does, whatever the model says
    #[arg(long, value_name = "NAME")]
    tokenizer_pre: Option<String>,
}

impl TokenizerArgs {
    pub fn load(&self, metadata: &Metadata) -> Outcome<Tokenizer> {
        let tokenizer = Tokenizer::new(metadata, self.tokenizer_pre.as_deref())?;
        if let Some(warning) = tokenizer.warning() {
            note!("warning: {warning}");
        }
        Ok(tokenizer)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceArgs {
    /// auto, cpu, gpu or gpu:N; auto never takes a software GPU
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// CPU threads [default: the cores that this process may use]
    #[arg(short, long, value_name = "N", allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(i32).range(-1..=1024))]
    threads: Option<i32>,
    /// The CPU's instruction set, of those in `kiln devices` [default: the first]
    #[arg(long, value_name = "NAME")]
    cpu_features: Option<Tier>,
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
    #[command(flatten)]
    _always: AlwaysOn,
}

/// llama.cpp's flags for the one type that a cache has.
#[derive(clap::Args)]
struct AlwaysOn {
    #[arg(long, hide = true, value_parser = ["f16"])]
    cache_type_k: Option<String>,
    #[arg(long, hide = true, value_parser = ["f16"])]
    cache_type_v: Option<String>,
}

fn gpu_layers(text: &str) -> Result<usize, &'static str> {
    match text {
        "all" | "auto" | "-1" => Ok(usize::MAX),
        count => count.parse().map_err(|_| "use a number, all or auto"),
    }
}

impl DeviceArgs {
    pub fn threads(&self) -> usize {
        // As in llama.cpp, 0 and -1 ask for the default.
        let given = self.threads.filter(|&count| count > 0);
        given.map_or_else(Device::default_threads, |count| count as usize)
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
        }
    }

    pub fn load(&self, model: &Compiled, sizes: &Sizes) -> Outcome<(Runtime, Device)> {
        let choice = if self.gpu_layers == 0 {
            DeviceChoice::Cpu
        } else {
            self.device
        };
        let (device, layers) = (
            Device::open(choice, self.threads(), self.cpu_features)?,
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
