//! Tuning, and the other flags of `kiln compile` that concern a GPU.

use super::device_args::GpuArgs;
use super::progress::Bars;
use super::{Failure, Outcome, ir};
use crate::backend::cpu;
use crate::backend::gpu::{self, Adapter, Class, Subject, Verdict};
use crate::compile::Compiled;
use crate::runtime::{DeviceChoice, Limits};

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
    #[arg(long, value_enum, conflicts_with = "tune")]
    target: Option<Class>,
    #[command(flatten)]
    gpu: GpuArgs,
}

impl TuningArgs {
    /// Returns lines for the summary.
    pub fn apply(&self, model: &mut Compiled) -> Outcome<String> {
        if let Some(class) = self.target {
            let (kernels, bytes) = ir::kernels(
                &model.program,
                class,
                self.gpu.gpu_features,
                Default::default(),
            )?;
            let (count, context) = (kernels.len(), ir::CONTEXT);
            return Ok(format!(
                "target       {count} kernels; {bytes} at a context of {context}\n"
            ));
        }
        if !self.tune {
            return Ok(String::new());
        }
        let choice = self.device.clone().unwrap_or(DeviceChoice::Gpus(vec![0]));
        let device = self.gpu.open(choice, cpu::Options::with_threads(1))?;
        let Some(adapter) = device.gpus().first() else {
            let fault = "--tune is for a GPU; name one with --device gpu:N, or leave it out";
            return Err(Failure::Usage(fault.into()));
        };
        tune(model, adapter)
    }
}

/// Gives the model its tuning, and returns lines that tell of it.
pub fn tune(model: &mut Compiled, adapter: &Adapter) -> Outcome<String> {
    let limits = Limits::of(&model.program.graph);
    let subject = Subject {
        program: &model.program,
        weights: &model.weights()?,
        vocabulary: limits.vocabulary,
        positions: limits.positions,
    };
    let (tuning, verdicts) = gpu::tune(adapter, subject, &Bars::default())?;
    model.program.tuning = Some(tuning);
    let width = verdicts.iter().map(|v| v.kernel.len()).max().unwrap_or(0);
    let mut text = format!("tuned for    {}\n", adapter.name());
    for Verdict {
        kernel,
        winner,
        gain,
        wrong,
    } in verdicts
    {
        text += &format!("  {kernel:width$}  {winner:26} {gain:.2} times the default\n");
        for schedule in wrong {
            note!("warning: {kernel} gave wrong results as {schedule}; run `kiln devices --check`");
        }
    }
    Ok(text)
}
