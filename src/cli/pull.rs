//! `kiln pull`

use kiln_store::Companions;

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
    /// Leave out a draft head (MTP) that is a file of its own, which only speculative decoding needs
    #[arg(long)]
    no_mtp: bool,
}

impl PullCommand {
    pub fn run(self) -> Outcome {
        let wanted = Companions {
            projector: !self.no_mmproj,
            draft_head: !self.no_mtp,
        };
        let model = kiln_store::pull_with(&self.name, true, wanted, &Bars::default())?;
        output::print(model.path.display())
    }
}
