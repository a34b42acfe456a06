//! Translates a kernel as a driver would get it, for the compilers of `scripts/check_kernels.py`.
//!
//! The output has no runtime checks and does not zero workgroup memory, as in `device.rs`.

use std::{env, fs, process::ExitCode};

use kiln_gpu::spirv;
use naga::back::{hlsl, pipeline_constants::process_overrides};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let outcome = match &arguments[..] {
        [format, input, output] => translate(format, input, output),
        _ => Err("usage: translate cs_5_1|cs_6_6|spirv KERNEL.wgsl OUTPUT".into()),
    };
    if let Err(error) = outcome {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn translate(format: &str, input: &str, output: &str) -> Result<()> {
    let source = fs::read_to_string(input)?;
    let module = naga::front::wgsl::parse_str(&source)?;
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module)?;
    // Kernels have no overrides, but wgpu takes this step, and it removes unused code.
    let entry = Some((naga::ShaderStage::Compute, "main"));
    let (module, info) = process_overrides(&module, &info, entry, &Default::default())?;
    let bytes = match format {
        "cs_5_1" => write_hlsl(&module, &info, hlsl::ShaderModel::V5_1)?,
        "cs_6_6" => write_hlsl(&module, &info, hlsl::ShaderModel::V6_6)?,
        "spirv" => write_spirv(&source)?,
        _ => return Err(format!("there is no format named {format}").into()),
    };
    Ok(fs::write(output, bytes)?)
}

fn write_hlsl(
    module: &naga::Module,
    info: &ModuleInfo,
    shader_model: hlsl::ShaderModel,
) -> Result<Vec<u8>> {
    // `num_workgroups` comes in a constant buffer, which must not collide with a kernel's own.
    let constants = hlsl::BindTarget {
        register: 1,
        ..Default::default()
    };
    let options = hlsl::Options {
        shader_model,
        special_constants_binding: Some(constants),
        zero_initialize_workgroup_memory: false,
        restrict_indexing: false,
        force_loop_bounding: false,
        ..Default::default()
    };
    let (mut text, pipeline) = (String::new(), Default::default());
    hlsl::Writer::new(&mut text, &options, &pipeline).write(module, info, None)?;
    Ok(text.into_bytes())
}

fn write_spirv(source: &str) -> Result<Vec<u8>> {
    let dialect = spirv::Dialect {
        version: (1, 6),
        has_dot_product: true,
    };
    Ok(bytemuck::cast_slice(&spirv::translate(source, dialect)?).to_vec())
}
