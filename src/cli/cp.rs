//! `kiln cp`

use std::ffi::OsString;

use kiln_store::OllamaName;

use super::progress::Bars;
use super::{Outcome, output};

#[derive(clap::Args)]
pub struct CpCommand {
    /// Any model that `kiln run` takes, but for a plan
    #[arg(value_name = "MODEL")]
    source: OsString,
    /// Its new NAME[:TAG]; a model in Ollama's store may keep its name, and is then Kiln's own too
    #[arg(value_name = "NAME")]
    name: String,
}

impl CpCommand {
    pub fn run(self) -> Outcome {
        let (name, bars) = (OllamaName::for_new_model(&self.name)?, Bars::default());
        kiln_store::copy(
            kiln_store::locate(&self.source, false, &bars)?,
            &name,
            &bars,
        )?;
        output::print(format!("copied {} to {name}", self.source.display()))
    }
}
