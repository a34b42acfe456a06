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
            let (name, size) = (model.name, DecimalBytes(model.bytes));
            // A named model may share its files with others.
            let bound = if model.id.is_some() { "up to " } else { "" };
            output::print(format!(
                "removed {name} from the store, freeing {bound}{size}"
            ))
        })
    }
}
