//! `kiln tokenize`

use std::ffi::OsString;
use std::path::PathBuf;

use super::options::{ModelArg, TokenizerArgs};
use super::{Failure, Outcome, output};
use crate::files;
use crate::text::EncodeOptions;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// The text
    text: Option<OsString>,
    /// The same as TEXT
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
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
    pub fn run(mut self) -> Outcome {
        let given = [self.model.take_spare(), self.text, self.prompt];
        let text = match (&Vec::from_iter(given.into_iter().flatten())[..], &self.file) {
            ([], Some(path)) => files::read_text(path)?,
            ([text], None) => text.as_encoded_bytes().to_vec(),
            _ => {
                return Err(Failure::Usage(
                    "give a model and one text: -p TEXT, or -f FILE".into(),
                ));
            }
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
