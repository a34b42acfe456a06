//! `kiln tokenize`

use kiln_base::files;
use kiln_text::EncodeOptions;

use super::options::{ModelArg, TokenizerArgs};
use super::prompt::{Prompt, PromptArgs};
use super::{Outcome, output};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    #[command(flatten)]
    prompt: PromptArgs,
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
        let text = match self.prompt.take(&mut self.model)? {
            Prompt::Text(text) => text.into_encoded_bytes(),
            Prompt::File(path) => files::read_text(&path)?,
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
