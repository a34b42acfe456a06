//! Runs a program on a GPU through wgpu. docs/gpu.md has the overview.
//!
//! [`lower`] specialises the templates in `shaders/` for a program and a [`Target`], and gives a
//! blueprint of buffers and dispatches; that needs no device. [`Gpu`] makes the blueprint real.
//!
//! This crate is a part of `kiln-llm`, which pins its exact version. It is not an API of its own.

mod adapter;
mod adapter_cache;
mod blueprint;
mod check;
mod commands;
mod device;
mod fault;
mod load;
mod lower;
mod matrix;
mod native;
mod peak;
mod records;
mod run;
mod schedule;
mod staging;
mod state;
mod target;
#[cfg(test)]
pub mod tests;
mod tiers;
mod timer;
mod tune;
mod upload;
mod wgsl;

use kiln_backend::{Capacity, Footprint, Program, Schedules};
use kiln_base::{Cause, Result, one_line, parallel};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};

use lower::{Choice, Options};
use target::Target;

pub use adapter::{Adapter, ExternalDevice, adapters};
pub use check::Check;
pub use load::GpuLoadOptions;
pub use run::Gpu;
pub use target::Class;
pub use tiers::Switches;
pub use tune::{Subject, Verdict, tune};

/// A generated WGSL module, whose entry point is `main`.
#[derive(Clone, Debug)]
pub struct Kernel {
    /// Unique within a program, and safe as the name of a file.
    pub name: String,
    pub source: String,
}

/// Every distinct module that `program` needs on a typical device of a class, validated, and the
/// memory that it takes there.
pub fn kernels(
    program: &Program,
    capacity: &Capacity,
    class: Class,
    switches: Switches,
) -> Result<(Vec<Kernel>, Footprint)> {
    let target = Target::of(class);
    let tiers = match switches {
        Switches::Auto | Switches::All => target.tiers(),
        Switches::Without(tiers) => target.tiers().without(tiers.iter()),
        Switches::Only(tiers) => tiers,
    };
    let defaults = Choice::Tuned(&Schedules::new());
    kernels_for(program, capacity, &target.keeping(tiers), defaults)
}

fn kernels_for(
    program: &Program,
    capacity: &Capacity,
    target: &Target,
    choice: Choice,
) -> Result<(Vec<Kernel>, Footprint)> {
    let options = Options {
        target,
        choice,
        streamed: &[],
    };
    let blueprint = lower::lower(program, capacity, options)?;
    let kernels = parallel::collect(blueprint.modules.iter().enumerate(), |(index, module)| {
        let kernel = Kernel {
            name: format!("{index:02}-{}", module.name),
            source: module.source.render(),
        };
        kernel.validate(target).map(|_| kernel)
    });
    Ok((
        kernels.into_iter().collect::<Result<_>>()?,
        blueprint.footprint(),
    ))
}

impl Kernel {
    fn validate(&self, target: &Target) -> Result<(naga::Module, ModuleInfo)> {
        let invalid = |report: String| Cause::InvalidKernel {
            name: self.name.clone(),
            report: one_line(&report),
        };
        let mut capabilities = Capabilities::default();
        capabilities.set(Capabilities::SUBGROUP, target.subgroups.is_some());
        capabilities.set(Capabilities::SHADER_FLOAT16, target.has_f16);
        capabilities.set(Capabilities::COOPERATIVE_MATRIX, target.matrices.is_some());
        let module = naga::front::wgsl::parse_str(&self.source)
            .map_err(|error| invalid(error.emit_to_string(&self.source)))?;
        let info = Validator::new(ValidationFlags::all(), capabilities)
            .validate(&module)
            .map_err(|error| invalid(error.emit_to_string(&self.source)))?;
        Ok((module, info))
    }
}
