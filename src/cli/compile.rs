//! `kiln compile`

use std::path::PathBuf;

use kiln_cpu::{CpuOptions, InstructionSet};
use kiln_engine::plan::{self, Packing, Plan};

use super::media_args::ProjectorArgs;
use super::options::ModelArg;
use super::progress::Bars;
use super::{Failure, Outcome, inspect, output};

#[derive(clap::Args)]
pub struct CompileCommand {
    #[command(flatten)]
    model: ModelArg,
    /// The plan to write; without --pack, its weights stay in the GGUF
    #[arg(short, long, value_name = "PLAN")]
    output: PathBuf,
    /// Keep each operation a kernel of its own
    #[arg(long)]
    no_fuse: bool,
    /// Put the weights in the plan, laid out as this CPU reads them, so that it starts at once
    #[arg(long)]
    pack: bool,
    /// The instruction set to lay them out for [default: the first in `kiln devices`]
    #[arg(long, value_name = "NAME", requires = "pack")]
    cpu_features: Option<InstructionSet>,
    #[command(flatten)]
    projector: ProjectorArgs,
    #[cfg(feature = "gpu")]
    #[command(flatten)]
    tuning: super::gpu::TuningArgs,
}

impl CompileCommand {
    pub fn run(self) -> Outcome {
        self.model.adapters.refuse()?;
        self.model.overrides.refuse()?;
        if !plan::is_plan(&self.output) {
            output::refuse_to_replace_a_model(&self.output)?;
        }
        let (mut source, bars) = (self.model.source()?, Bars::default());
        source.media = self.projector.options();
        if source.media.limits != Default::default() {
            let fault = "a plan keeps no limit on a picture's tokens; give it when the plan is run";
            return Err(Failure::Usage(fault.into()));
        }
        // A model's own adapters stay out of the graph, and are applied as the plan is opened.
        let stored = source.locate(&bars)?;
        let model =
            plan::compile_or_open(&stored.files.path, !self.no_fuse, &source.overrides, &bars)?;
        model.weights()?;
        let reader = source
            .media
            .join(&mut model.clone(), &stored.files, &bars)?;
        let projector = reader.projector().map(|it| &**it);
        #[cfg(feature = "gpu")]
        let (model, tuned) = self.tuning.apply(model)?;
        let needs = inspect::Needs::of(&model)?;
        // A packed plan has no GGUF that a new plan could point to.
        let was_packed = plan::is_plan(model.gguf.path());
        if was_packed {
            // A new checksum would vouch for whatever has happened to its weights.
            Plan::open(model.gguf.path())?.verify()?;
        }
        let is_packed = self.pack || was_packed;
        let tier = self.cpu_features.unwrap_or(InstructionSet::available()[0]);
        let packing = is_packed.then(|| Packing {
            lanes: tier.strip_rows(),
            threads: CpuOptions::default_threads(),
        });
        plan::write_with(
            &model,
            stored.attachments().as_ref(),
            projector,
            packing,
            &self.output,
        )?;
        let (plan, gguf) = (self.output.display(), model.gguf.path().display());
        let mut summary = format!("plan         {plan}\nmodel        {gguf}\n");
        if let Some(projector) = projector {
            summary += &format!("projector    {}\n", projector.gguf().path().display());
        }
        if is_packed {
            summary += &format!("packed for   {}\n", tier.name());
        }
        #[cfg(feature = "gpu")]
        summary.push_str(&tuned);
        output::print(format!("{summary}{needs}"))
    }
}
