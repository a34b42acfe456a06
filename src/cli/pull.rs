//! `kiln pull`

use kiln_store::Projectors;

use super::progress::Bars;
use super::{Outcome, output};

#[derive(clap::Args)]
pub struct PullCommand {
    /// OWNER/REPO[:QUANT] on Hugging Face [default QUANT: Q4_K_M, or Q8_0 for a checkpoint], or MODEL[:TAG] in Ollama's registry
    #[arg(value_name = "NAME")]
    name: String,
    /// Leave out the projector, which only pictures and sound need
    #[arg(long)]
    no_mmproj: bool,
}

impl PullCommand {
    pub fn run(self) -> Outcome {
        let projectors = match self.no_mmproj {
            true => Projectors::Skip,
            false => Projectors::Include,
        };
        let model = kiln_store::pull_with(&self.name, true, projectors, &Bars::default())?;
        output::print(model.path.display())
    }
}
