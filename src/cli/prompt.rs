//! The text that a command works on.

use std::ffi::OsString;
use std::path::PathBuf;

use super::options::ModelArg;
use super::{Failure, Outcome};

#[derive(clap::Args)]
pub struct PromptArgs {
    /// The text
    text: Option<OsString>,
    /// The same as TEXT
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<OsString>,
    /// Read the text from a file
    #[arg(short, long)]
    pub file: Option<PathBuf>,
}

pub enum Prompt {
    Text(OsString),
    File(PathBuf),
}

impl PromptArgs {
    /// `None` if there is no text, and an error if there are several.
    pub fn take_optional(&mut self, model: &mut ModelArg) -> Outcome<Option<Prompt>> {
        let texts = [model.take_spare(), self.text.take(), self.prompt.take()];
        let texts = texts.into_iter().flatten().map(Prompt::Text);
        let mut given = texts.chain(self.file.clone().map(Prompt::File));
        match (given.next(), given.next()) {
            (prompt, None) => Ok(prompt),
            _ => Err(not_one_text()),
        }
    }

    pub fn take(&mut self, model: &mut ModelArg) -> Outcome<Prompt> {
        self.take_optional(model)?.ok_or_else(not_one_text)
    }
}

fn not_one_text() -> Failure {
    Failure::Usage("give a model and one text: -p TEXT, or -f FILE".into())
}

pub fn unicode(text: OsString) -> Outcome<String> {
    let fault = |_| Failure::Usage("the text is not UTF-8; give it in a file with -f".into());
    text.into_string().map_err(fault)
}
