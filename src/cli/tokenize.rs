//! `kiln tokenize`

use kiln_base::files;
use kiln_text::EncodeOptions;

use super::options::{ModelArg, TokenizerArgs};
use super::prompt::{PromptArgs, PromptInput};
use super::{Outcome, output};

#[derive(clap::Args)]
pub struct TokenizeCommand {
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

impl TokenizeCommand {
    pub fn run(mut self) -> Outcome {
        let text = match self.prompt.take(&mut self.model)? {
            PromptInput::Text(text) => text.into_encoded_bytes(),
            PromptInput::File(path) => files::read_text(&path)?,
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
