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
}

impl ConvertCommand {
    pub fn run(self) -> Outcome {
        kiln_store::export(&self.source, self.recipe, &self.output, &Bars::default())?;
        let file = self
            .output
            .metadata()
            .map_err(Error::io("read", &self.output))?;
        let (path, size) = (self.output.display(), output::size(file.len() as usize));
        output::print(format!("{path}: {}, {size}", self.recipe.name()))
    }
}
