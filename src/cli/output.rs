//! Writing results.

use std::borrow::Cow;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::path::Path;

use kiln_base::{Error, files};
use kiln_engine::plan;
use kiln_formats::gguf;

use super::Outcome;

/// Writes to stdout, with no control characters if that is a terminal, and says whether anyone is still reading.
pub fn stream(text: &str) -> Result<bool, Error> {
    let mut stdout = io::stdout().lock();
    let text = harmless(text, stdout.is_terminal());
    match stdout
        .write_all(text.as_bytes())
        .and_then(|()| stdout.flush())
    {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(Error::io("write", Path::new("the output"))(error)),
    }
}

/// Replaces control characters on a terminal, so that a model's text cannot move the cursor or
/// change its settings.
pub fn harmless(text: &str, is_terminal: bool) -> Cow<'_, str> {
    let is_command = |c: char| c.is_control() && c != '\n' && c != '\t';
    match is_terminal {
        true => text
            .replace('\r', "")
            .replace(is_command, "\u{FFFD}")
            .into(),
        false => text.into(),
    }
}

/// Writes a whole result, ended by one newline.
pub fn print(text: impl std::fmt::Display) -> Outcome {
    stream(&format!("{}\n", text.to_string().trim_end()))?;
    Ok(())
}

/// Whether the file starts as a GGUF or a plan does.
pub fn holds_a_model(path: &Path) -> bool {
    plan::is_plan(path) || files::starts_with(path, gguf::MAGIC)
}

/// A slip of `-o` must not cost anyone a model, or a plan.
pub fn refuse_to_replace_a_model(path: &Path) -> Outcome {
    let is_checkpoint = path.exists() && path.extension().is_some_and(|it| it == "safetensors");
    if is_checkpoint || holds_a_model(path) {
        let path = path.display();
        return Err(Error::Input(format!("{path} is a model; give -o another name")).into());
    }
    Ok(())
}

/// The start of a NumPy file of f32, which the numbers follow in little-endian order.
pub fn npy_header(shape: &[usize]) -> Vec<u8> {
    const MAGIC_AND_VERSION: &[u8] = b"\x93NUMPY\x01\x00";
    let shape: String = shape.iter().map(|dim| format!("{dim}, ")).collect();
    let text = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({shape}), }}");
    let prefix = MAGIC_AND_VERSION.len() + 2;
    let len = (prefix + text.len() + 1).next_multiple_of(64) - prefix;
    let padded = format!("{text:width$}\n", width = len - 1);
    [
        MAGIC_AND_VERSION,
        &(len as u16).to_le_bytes(),
        padded.as_bytes(),
    ]
    .concat()
}

pub fn size(bytes: usize) -> String {
    indicatif::BinaryBytes(bytes as u64).to_string()
}

#[test]
fn a_terminal_gets_no_commands_and_a_pipe_gets_every_byte() {
    let text = "a\x1b]0;title\x07\tb\r\n";
    assert_eq!(harmless(text, true), "a\u{FFFD}]0;title\u{FFFD}\tb\n");
    assert_eq!(harmless(text, false), text);
}
