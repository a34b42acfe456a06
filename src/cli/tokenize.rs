//! `kiln tokenize`

use std::ffi::OsString;
use std::path::PathBuf;

use super::options::{ModelArg, TokenizerArgs};
use super::{Outcome, output};
use crate::files;
use crate::text::EncodeOptions;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// The text
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    #[arg(required_unless_present = "file", conflicts_with = "file")]
    prompt: Option<OsString>,
    /// Take the text from a file, byte for byte
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// Add no special token at either end
    #[arg(long)]
    no_bos: bool,
    /// Treat the spelling of a control token as ordinary text
    #[arg(long)]
    no_parse_special: bool,
    #[command(flatten)]
    tokenizer: TokenizerArgs,
}

impl Args {
    pub fn run(self) -> Outcome {
        let text = match &self.file {
            Some(path) => files::read_text(path)?,
            None => self.prompt.unwrap_or_default().into_encoded_bytes(),
        };
        let options = EncodeOptions {
            add_special: !self.no_bos,
            parse_special: !self.no_parse_special,
        };
        let ids = self
            .tokenizer
            .load(&self.model.metadata()?)?
            .encode(&text, options)?;
        output::print(format!("{ids:?}"))
    }
}
