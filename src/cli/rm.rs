//! `kiln rm`

use std::ffi::OsString;

use indicatif::DecimalBytes;

use super::progress::Bars;
use super::{Outcome, output};

#[derive(clap::Args)]
pub struct RmCommand {
    /// Names as `kiln list` shows them; a folder's name deletes only its conversion
    #[arg(value_name = "NAME", required = true)]
    names: Vec<OsString>,
}

impl RmCommand {
    pub fn run(self) -> Outcome {
        self.names.iter().try_for_each(|name| {
            let model = kiln_store::remove(name, &Bars::default())?;
            let size = DecimalBytes(model.bytes);
            output::print(format!(
                "removed {} from the store, freeing {size}",
                model.name
            ))
        })
    }
}
