//! Writing results.

use std::io::{self, ErrorKind, Write};
use std::path::Path;

use kiln_base::{Error, files};
use kiln_engine::plan;
use kiln_formats::gguf;

use super::Outcome;

/// Writes to stdout, and says whether anyone is still reading.
pub fn stream(text: &str) -> Result<bool, Error> {
    let mut stdout = io::stdout().lock();
    match stdout
        .write_all(text.as_bytes())
        .and_then(|()| stdout.flush())
    {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(Error::io("write", Path::new("the output"))(error)),
    }
}

/// Writes a whole result, ended by one newline.
pub fn print(text: impl std::fmt::Display) -> Outcome {
    stream(&format!("{}\n", text.to_string().trim_end()))?;
    Ok(())
}

/// A slip of `-o` must not cost anyone a model, or a plan.
pub fn refuse_to_replace_a_model(path: &Path) -> Outcome {
    let is_checkpoint = path.exists() && path.extension().is_some_and(|it| it == "safetensors");
    if is_checkpoint || plan::is_plan(path) || files::starts_with(path, gguf::MAGIC) {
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
