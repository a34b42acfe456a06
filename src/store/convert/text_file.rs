//! A checkpoint's text files, in whichever encoding an editor or PowerShell left them.

use std::path::Path;

use kiln_base::{Error, Result, encoding, files};
use serde::de::DeserializeOwned;

use super::lfs;

/// This is several times the largest `tokenizer.json` in use.
const MAX_BYTES: usize = 128 << 20;

pub fn read(path: &Path) -> Result<String> {
    let bytes = files::map(path)?;
    let corrupt = |fault| Error::Corrupt(format!("{} {fault}", path.display()));
    if bytes.len() > MAX_BYTES {
        return Err(corrupt("is over the limit of 128 MiB"));
    }
    lfs::refuse_pointer(&bytes, path)?;
    let text = encoding::decode(&bytes).ok_or_else(|| corrupt("is neither UTF-8 nor UTF-16"))?;
    Ok(text.into_owned())
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read(path)?)
        .map_err(|fault| Error::Corrupt(format!("{} is malformed: {fault}", path.display())))
}
