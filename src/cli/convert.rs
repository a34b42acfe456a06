//! `kiln convert`

use std::ffi::OsString;
use std::path::PathBuf;

use kiln_base::Error;
use kiln_store::quantize::Recipe;

use super::progress::Bars;
use super::{Outcome, output};

#[derive(clap::Args)]
pub struct ConvertCommand {
    /// A safetensors folder, or owner/repo on Hugging Face
    source: OsString,
    /// The file to write
    #[arg(short, long, alias = "outfile", value_name = "OUT.gguf")]
    output: PathBuf,
    /// Any type that `kiln quantize` makes
    #[arg(
        long = "type",
        alias = "outtype",
        value_name = "TYPE",
        default_value = "F16"
    )]
    #[arg(value_parser = Recipe::from_name)]
    recipe: Recipe,
    /// Leave out the draft head for multi-token prediction
    #[arg(long, alias = "no-nextn")]
    no_mtp: bool,
}

impl ConvertCommand {
    pub fn run(self) -> Outcome {
        let projector = kiln_store::export(
            &self.source,
            self.recipe,
            !self.no_mtp,
            &self.output,
            &Bars::default(),
        )?;
        let files = [(&self.output, self.recipe.name())].into_iter();
        for (path, kind) in files.chain(projector.iter().map(|path| (path, "projector"))) {
            let size = path.metadata().map_err(Error::io("read", path))?.len();
            output::print(format!(
                "{}: {kind}, {}",
                path.display(),
                output::size(size as usize)
            ))?;
        }
        Ok(())
    }
}
