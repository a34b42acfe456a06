//! The text that a command works on.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use kiln_base::{Error, files};

use super::options::ModelArg;
use super::{Failure, Outcome};

#[derive(clap::Args)]
pub struct PromptArgs {
    /// The text
    text: Option<OsString>,
    /// The same as TEXT
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<OsString>,
    /// Read the text from a file, or from stdin for -
    #[arg(short, long)]
    pub file: Option<PathBuf>,
}

pub enum PromptInput {
    Text(OsString),
    File(PathBuf),
}

impl PromptArgs {
    /// Takes the text. Returns `None` if there is none, and an error if there are several.
    pub fn take_optional(&mut self, model: &mut ModelArg) -> Outcome<Option<PromptInput>> {
        let texts = [model.take_spare(), self.text.take(), self.prompt.take()];
        let texts = texts.into_iter().flatten().map(PromptInput::Text);
        let mut given = texts.chain(self.file.clone().map(PromptInput::File));
        match (given.next(), given.next()) {
            (prompt, None) => Ok(prompt),
            _ => Err(not_one_text()),
        }
    }

    pub fn take(&mut self, model: &mut ModelArg) -> Outcome<PromptInput> {
        self.take_optional(model)?.ok_or_else(not_one_text)
    }

    /// The text that was given, or else what is piped in. `-f -` asks for both.
    pub fn take_or_piped(&mut self, model: &mut ModelArg) -> Outcome<String> {
        self.take_if_any(model)?.ok_or_else(not_one_text)
    }

    /// The same, where there need be no text.
    pub fn take_if_any(&mut self, model: &mut ModelArg) -> Outcome<Option<String>> {
        let stdin = Path::new("-");
        let wants_both = self.file.take_if(|path| path == stdin).is_some();
        let given = self.take_optional(model)?.map(PromptInput::read);
        Ok(match given.transpose()? {
            given if wants_both => {
                let texts = [Some(read(stdin)?), given].into_iter().flatten();
                Some(Vec::from_iter(texts.filter(|text| !text.is_empty())).join("\n\n"))
            }
            None if !io::stdin().is_terminal() => Some(read(stdin)?).filter(|it| !it.is_empty()),
            given => given,
        })
    }
}

/// Says so if text is waiting on stdin, and returns whether it did. Nothing is read, because that
/// would take the input of a shell's loop, or wait for a pipe that is never closed.
pub fn mention_unread_stdin() -> bool {
    let is_waiting = !io::stdin().is_terminal() && has_unread_stdin();
    if is_waiting {
        note!("The text on stdin is not part of the prompt; add `-f -` to put it there.");
    }
    is_waiting
}

#[cfg(unix)]
fn has_unread_stdin() -> bool {
    let mut count: std::ffi::c_int = 0;
    // SAFETY: this request writes one int, the number of bytes that can be read at once.
    unsafe { libc::ioctl(libc::STDIN_FILENO, libc::FIONREAD, &mut count) == 0 && count > 0 }
}

/// On Windows the size of a pipe is what is waiting in it.
#[cfg(windows)]
fn has_unread_stdin() -> bool {
    use std::io::Seek;
    let handle = std::os::windows::io::AsHandle::as_handle(&io::stdin()).try_clone_to_owned();
    let unread = handle
        .map(std::fs::File::from)
        .and_then(|mut file| Ok(file.metadata()?.len() > file.stream_position().unwrap_or(0)));
    unread.unwrap_or(false)
}

impl PromptInput {
    pub fn read(self) -> Outcome<String> {
        match self {
            Self::Text(text) => unicode(text),
            Self::File(path) => Ok(read(&path)?),
        }
    }
}

/// Reads a file, or stdin for `-`. Like llama.cpp, this drops the newline that editors end one
/// with.
pub fn read(path: &Path) -> Result<String, Error> {
    let bytes = match path == "-" {
        true => files::read_text_from(io::stdin(), Path::new("the piped text"))?,
        false => files::read_text(path)?,
    };
    let text = decode(&bytes, path)?;
    Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned())
}

/// Reads a text file as it is, but for its encoding and its line ends.
pub fn read_file(path: &Path) -> Result<String, Error> {
    decode(&files::read_text(path)?, path)
}

/// A command may read several files, so the error says which.
fn decode(bytes: &[u8], path: &Path) -> Result<String, Error> {
    kiln_base::encoding::decode_user_file(bytes).map_err(|error| match path == "-" {
        true => error,
        false => Error::Input(format!("{}: {error}", path.display())),
    })
}

fn not_one_text() -> Failure {
    Failure::Usage("give a model and one text: -p TEXT, or -f FILE".into())
}

pub fn unicode(text: OsString) -> Outcome<String> {
    let fault = |_| Failure::Usage("the text is not UTF-8; give it in a file with -f".into());
    text.into_string().map_err(fault)
}
