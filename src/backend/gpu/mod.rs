//! Runs a program on a GPU through wgpu. docs/gpu.md has the overview.
//!
//! [`lower`] specialises the templates in `shaders/` for a program and a [`Target`], and gives a
//! blueprint of buffers and dispatches; that needs no device. [`Gpu`] makes the blueprint real.

mod adapter;
mod blueprint;
mod device;
mod lower;
mod matrix;
mod parallel;
mod records;
mod run;
mod schedule;
mod target;
#[cfg(test)]
mod tests;
mod upload;
mod wgsl;

use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};

pub use adapter::{Adapter, adapters};
pub use run::Gpu;
use target::Target;

use super::{Capacity, Program};
use crate::error::{Error, Result, one_line};

/// A generated WGSL module, whose entry point is `main`.
#[derive(Clone, Debug)]
pub struct Kernel {
    /// Unique within a program, and safe as the name of a file.
    pub name: String,
    pub source: String,
}

/// Every distinct module that `program` needs on a typical discrete card, validated.
pub fn kernels(program: &Program, capacity: &Capacity) -> Result<Vec<Kernel>> {
    kernels_for(program, capacity, &Target::DISCRETE)
}

fn kernels_for(program: &Program, capacity: &Capacity, target: &Target) -> Result<Vec<Kernel>> {
    let modules = lower::lower(program, capacity, target)?.modules;
    let kernels = parallel::map(modules.into_iter(), |module| {
        let (name, source) = (module.name, module.source.render());
        let kernel = Kernel { name, source };
        kernel.validate(target).map(|_| kernel)
    });
    kernels.into_iter().collect()
}

impl Kernel {
    fn validate(&self, target: &Target) -> Result<(naga::Module, ModuleInfo)> {
        let invalid = |report: String| {
            let report = one_line(&report);
            let name = &self.name;
            Error::Unsupported(format!(
                "the kernel {name} is invalid ({report}); use --device cpu"
            ))
        };
        let mut capabilities = Capabilities::default();
        capabilities.set(Capabilities::SUBGROUP, target.subgroups.is_some());
        let module = naga::front::wgsl::parse_str(&self.source)
            .map_err(|error| invalid(error.emit_to_string(&self.source)))?;
        let info = Validator::new(ValidationFlags::all(), capabilities)
            .validate(&module)
            .map_err(|error| invalid(error.emit_to_string(&self.source)))?;
        Ok((module, info))
    }
}
