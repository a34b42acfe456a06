//! `kiln pull`

use std::ffi::OsString;

use super::progress::Bars;
use super::{Outcome, output};

#[derive(clap::Args)]
pub struct PullCommand {
    /// A repository on Hugging Face [default QUANT: Q4_K_M, or Q8_0 for a checkpoint]
    #[arg(value_name = "OWNER/REPO[:QUANT]")]
    name: OsString,
}

impl PullCommand {
    pub fn run(self) -> Outcome {
        output::print(kiln_store::resolve(&self.name, true, &Bars::default())?.display())
    }
}
