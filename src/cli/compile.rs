//! `kiln compile`

use std::path::PathBuf;

use super::options::ModelArg;
use super::tuning::TuningArgs;
use super::{Outcome, inspect, output};
use crate::plan;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// The plan to write; its weights stay in the GGUF
    #[arg(short, long, value_name = "PLAN")]
    output: PathBuf,
    /// Keep each operation a kernel of its own
    #[arg(long)]
    no_fuse: bool,
    #[command(flatten)]
    tuning: TuningArgs,
}

impl Args {
    pub fn run(self) -> Outcome {
        self.model.adapters.refuse()?;
        if !plan::is_plan(&self.output) {
            output::refuse_to_replace_a_model(&self.output)?;
        }
        let mut model = self.model.compile(!self.no_fuse)?;
        model.weights()?;
        let tuned = self.tuning.apply(&mut model)?;
        let needs = inspect::Needs::of(&model)?;
        plan::write(&model, &self.output)?;
        let (plan, gguf) = (self.output.display(), model.gguf.path().display());
        output::print(format!(
            "plan         {plan}\nmodel        {gguf}\n{tuned}{needs}"
        ))
    }
}
