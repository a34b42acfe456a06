//! Generates and validates a program's kernels without a device.

use kiln_backend::{Capacity, Footprint, Program, Schedules};
use kiln_base::{Cause, Result, one_line, parallel};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};

use crate::lower::{self, LowerOptions, ScheduleChoice};
use crate::target::{Class, GpuTarget};
use crate::tiers::TierChoice;

/// A generated WGSL module, whose entry point is `main`.
#[derive(Clone, Debug)]
pub struct Shader {
    /// Unique within a program, and safe as the name of a file.
    pub name: String,
    pub source: String,
}

/// Generates and validates every distinct module that `program` needs on a typical device of a
/// class. Also returns the memory that it takes there.
pub fn kernels(
    program: &Program,
    capacity: &Capacity,
    class: Class,
    tier_choice: TierChoice,
) -> Result<(Vec<Shader>, Footprint)> {
    let common = GpuTarget::of(class);
    let target = common.with_usual_matrices();
    let tiers = match tier_choice {
        TierChoice::Auto => common.tiers(),
        TierChoice::All => target.tiers(),
        TierChoice::Without(tiers) => common.tiers().without(tiers.iter()),
        TierChoice::Only(tiers) => tiers,
    };
    let defaults = ScheduleChoice::Tuned(&Schedules::new());
    kernels_for(program, capacity, &target.keeping(tiers), defaults)
}

pub(crate) fn kernels_for(
    program: &Program,
    capacity: &Capacity,
    target: &GpuTarget,
    choice: ScheduleChoice,
) -> Result<(Vec<Shader>, Footprint)> {
    let options = LowerOptions {
        target,
        choice,
        streamed: &[],
    };
    let blueprint = lower::lower(program, capacity, options)?;
    let kernels = parallel::collect(blueprint.modules.iter().enumerate(), |(index, module)| {
        let kernel = Shader {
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

impl Shader {
    pub(crate) fn validate(&self, target: &GpuTarget) -> Result<(naga::Module, ModuleInfo)> {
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
