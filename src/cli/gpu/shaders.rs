//! Kernels for a kind of GPU that need not be here.

use std::path::Path;

use clap::builder::PossibleValue;
use kiln_backend::{CacheTypes, Capacity, Footprint, Program};
use kiln_base::{Error, Result, files};
use kiln_gpu::{Class, Shader, TierChoice};

use super::GpuArgs;
use crate::cli::device_args::CacheArgs;
use crate::cli::inspect::DEFAULT_STEP;
use crate::cli::{Outcome, output};

/// The context that shaders are generated for.
pub const CONTEXT: usize = 4096;

#[derive(clap::Args)]
pub struct ShaderArgs {
    /// The kind of GPU that the kernels are for
    #[arg(long, default_value = "discrete", value_parser = class())]
    target: Class,
    #[command(flatten)]
    gpu: GpuArgs,
    #[command(flatten)]
    cache: CacheArgs,
}

pub fn class() -> impl clap::builder::TypedValueParser<Value = Class> {
    let choices = [
        (
            Class::Discrete,
            "discrete",
            "A recent card from AMD, NVIDIA or Intel",
        ),
        (
            Class::Integrated,
            "integrated",
            "A GPU that shares the processor's memory",
        ),
        (Class::Apple, "apple", "Apple silicon"),
        (Class::Webgpu, "webgpu", "No more than core WebGPU promises"),
    ];
    crate::cli::options::one_of(
        choices.map(|(class, name, help)| (PossibleValue::new(name).help(help), class)),
    )
}

impl ShaderArgs {
    pub fn cache_types(&self) -> CacheTypes {
        self.cache.types()
    }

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

/// Generates a program's kernels, and returns them with the memory that they would need for a
/// context of [`CONTEXT`].
pub fn kernels(
    program: &Program,
    class: Class,
    tiers: TierChoice,
    cache_types: CacheTypes,
) -> Result<(Vec<Shader>, Footprint)> {
    let capacity = Capacity {
        cache_types,
        ..Capacity::for_one(program, DEFAULT_STEP, CONTEXT)
    };
    kiln_gpu::kernels(program, &capacity, class, tiers)
}
