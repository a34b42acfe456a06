//! How a file that cannot be decoded is reported.

use std::panic::{UnwindSafe, catch_unwind};

use kiln_base::{Error, Result};

use crate::identify::Container;

/// Leaves out the decoder's own text, which may span lines and quote the file's bytes.
pub fn damaged(container: Container) -> Error {
    Error::Input(format!(
        "the {} file is damaged or cut short; copy or export it again",
        container.name()
    ))
}

/// For a well-formed file that uses a rare part of its format.
pub fn unsupported(container: Container) -> Error {
    Error::Input(format!(
        "the {} file is damaged, or uses an encoding that is not supported; convert it to {}",
        container.name(),
        container.format().containers()
    ))
}

/// Keeps a bug in another crate's decoder from ending a server's thread.
pub fn contain_panic<T>(
    container: Container,
    decode: impl FnOnce() -> Result<T> + UnwindSafe,
) -> Result<T> {
    catch_unwind(decode).unwrap_or_else(|_| {
        Err(Error::Input(format!(
            "the {} decoder crashed on this file, which is probably damaged; export it again",
            container.name()
        )))
    })
}
