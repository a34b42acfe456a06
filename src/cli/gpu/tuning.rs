//! Tuning, and the other flags of `kiln compile` that concern a GPU.

use kiln_engine::compile::Compiled;
use kiln_engine::runtime::{DeviceChoice, DeviceOptions, GraphLimits};
use kiln_gpu::{Adapter, Class, GpuDevice, TuningResult, TuningSubject};

use super::{GpuArgs, shaders};
use crate::cli::progress::Bars;
use crate::cli::{Failure, Outcome};

#[derive(clap::Args)]
#[command(next_help_heading = "GPU")]
pub struct TuningArgs {
    /// Time each kernel's schedules on the GPU, and keep the fastest in the plan and for later runs
    #[arg(long)]
    tune: bool,
    /// The GPU to tune for, such as gpu:1 [default: the first]
    #[arg(long)]
    device: Option<DeviceChoice>,
    /// Generate and validate the kernels for a kind of GPU that is not here, and report its memory
    #[arg(long, value_parser = shaders::class(), conflicts_with = "tune")]
    target: Option<Class>,
    #[command(flatten)]
    gpu: GpuArgs,
}

impl TuningArgs {
    /// Tunes or validates the kernels as the flags ask. Also returns lines for the summary.
    pub fn apply(&self, model: Compiled) -> Outcome<(Compiled, String)> {
        if let Some(class) = self.target {
            let (kernels, bytes) = shaders::kernels(
                &model.program,
                class,
                self.gpu.gpu_features,
                Default::default(),
            )?;
            let (count, context) = (kernels.len(), shaders::CONTEXT);
            let line = format!("target       {count} kernels; {bytes} at a context of {context}\n");
            return Ok((model, line));
        }
        if !self.tune {
            return Ok((model, String::new()));
        }
        let choice = self.device.clone().unwrap_or(DeviceChoice::Gpus(vec![0]));
        let options = DeviceOptions {
            gpu_features: self.gpu.gpu_features,
            ..DeviceOptions::new(choice, kiln_cpu::CpuOptions::with_threads(1))
        };
        let device = crate::load::open_devices(
            options,
            [&model],
            None,
            Default::default(),
            &Bars::default(),
        )?;
        if device.gpus().is_empty() {
            let fault = "--tune is for a GPU; name one with --device gpu:N, or leave it out";
            return Err(Failure::Usage(fault.into()));
        }
        tune(model, &device.gpus()[..1])
    }
}

/// Returns the model with its tuning, and lines that report the results.
pub fn tune(mut model: Compiled, gpus: &[GpuDevice]) -> Outcome<(Compiled, String)> {
    let lines = gpus.iter().map(|gpu| tune_for(&mut model, gpu.adapter()));
    let lines = lines.collect::<Outcome<_>>()?;
    Ok((model, lines))
}

fn tune_for(model: &mut Compiled, adapter: &Adapter) -> Outcome<String> {
    let limits = GraphLimits::of(&model.program.graph);
    let subject = TuningSubject {
        program: &model.program,
        weights: &model.weights()?,
        vocabulary: limits.vocabulary,
        positions: limits.positions,
    };
    let (tuning, results) = kiln_gpu::tune(adapter, subject, &Bars::default())?;
    model.program.tuning = Some(tuning);
    let width = results.iter().map(|v| v.kernel.len()).max().unwrap_or(0);
    let mut text = format!("tuned for    {}\n", adapter.name());
    for TuningResult {
        kernel,
        winner,
        gain,
        wrong,
    } in results
    {
        text += &format!("  {kernel:width$}  {winner:26} {gain:.2} times the default\n");
        for schedule in wrong {
            note!("warning: {kernel} gave wrong results as {schedule}; run `kiln devices --check`");
        }
    }
    Ok(text)
}
