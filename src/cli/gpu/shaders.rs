//! Kernels for a kind of GPU that need not be here.

use std::path::Path;

use clap::builder::PossibleValue;

use super::GpuArgs;
use crate::backend::gpu::{self, Class, Kernel, Switches};
use crate::backend::{CacheTypes, Capacity, Footprint, Program};
use crate::cli::device_args::CacheArgs;
use crate::cli::inspect::DEFAULT_STEP;
use crate::cli::{Outcome, output};
use crate::error::{Error, Result};
use crate::files;

/// The context that shaders are generated for.
pub const CONTEXT: usize = 4096;

#[derive(clap::Args)]
pub struct ShaderArgs {
    /// The kind of GPU that the kernels are for
    #[arg(long, value_enum, default_value_t = Class::Discrete)]
    target: Class,
    #[command(flatten)]
    gpu: GpuArgs,
    #[command(flatten)]
    cache: CacheArgs,
}

impl clap::ValueEnum for Class {
    fn value_variants<'a>() -> &'a [Self] {
        &[Self::Discrete, Self::Integrated, Self::Apple, Self::Webgpu]
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        let (name, help) = match self {
            Self::Discrete => ("discrete", "A recent card from AMD, NVIDIA or Intel"),
            Self::Integrated => ("integrated", "A GPU that shares the processor's memory"),
            Self::Apple => ("apple", "Apple silicon"),
            Self::Webgpu => ("webgpu", "No more than core WebGPU promises"),
        };
        Some(PossibleValue::new(name).help(help))
    }
}

impl ShaderArgs {
    pub fn emit(&self, program: &Program, folder: Option<&Path>) -> Outcome {
        let (kernels, _) = kernels(
            program,
            self.target,
            self.gpu.gpu_features,
            self.cache.types(),
        )?;
        let Some(folder) = folder else {
            let titled = kernels
                .iter()
                .map(|k| format!("// {}.wgsl\n{}\n", k.name, k.source));
            return output::print(titled.collect::<String>());
        };
        std::fs::create_dir_all(folder).map_err(Error::io("create", folder))?;
        for kernel in &kernels {
            files::write(
                &folder.join(format!("{}.wgsl", kernel.name)),
                kernel.source.as_bytes(),
            )?;
        }
        note!("Wrote {} kernels to {}", kernels.len(), folder.display());
        Ok(())
    }
}

/// With the memory that they would need for a context of [`CONTEXT`].
pub fn kernels(
    program: &Program,
    class: Class,
    switches: Switches,
    cache_types: CacheTypes,
) -> Result<(Vec<Kernel>, Footprint)> {
    let capacity = Capacity {
        cache_types,
        ..Capacity::for_one(program, DEFAULT_STEP, CONTEXT)
    };
    gpu::kernels(program, &capacity, class, switches)
}
