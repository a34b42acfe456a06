//! `kiln pull`

use super::progress::Bars;
use super::{Outcome, output};

#[derive(clap::Args)]
pub struct PullCommand {
    /// OWNER/REPO[:QUANT] on Hugging Face [default QUANT: Q4_K_M, or Q8_0 for a checkpoint], or MODEL[:TAG] in Ollama's registry
    #[arg(value_name = "NAME")]
    name: String,
}

impl PullCommand {
    pub fn run(self) -> Outcome {
        output::print(
            kiln_store::pull(&self.name, true, &Bars::default())?
                .path
                .display(),
        )
    }
}
