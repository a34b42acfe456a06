//! The one error type. Its text is a single line that names the cause and the remedy.

use std::io;
use std::path::{Path, PathBuf};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot {action} {}: {source}; {}", path.display(), remedy(source))]
    Io {
        action: &'static str,
        path: PathBuf,
        source: io::Error,
    },
    /// A model's content is damaged or contradicts itself.
    #[error("{0}; download or convert the model again")]
    Corrupt(String),
    /// A well-formed file needs something that Kiln lacks, or is not a model at all.
    #[error("{0}")]
    Unsupported(String),
    /// A plan is damaged, or no longer matches its weights.
    #[error("{0}")]
    Plan(String),
    /// The caller asked for something impossible.
    #[error("{0}")]
    Input(String),
    /// A device is missing, too small, or failed.
    #[error("{0}")]
    Device(String),
    /// A GPU gave out while a model was loaded onto it. The text starts with its name.
    #[error("{0}")]
    GpuFull(String),
    /// The hub could not be reached, or refused.
    #[cfg(feature = "hub")]
    #[error("{0}")]
    Hub(String),
}

impl Error {
    /// For `map_err`: `action` completes "cannot ...", as in "read".
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Io {
            action,
            path: path.to_owned(),
            source,
        }
    }
}

fn remedy(error: &io::Error) -> &'static str {
    use io::ErrorKind::*;
    match error.kind() {
        PermissionDenied | ReadOnlyFilesystem => "check the permissions",
        StorageFull | QuotaExceeded | FileTooLarge => "free some disk space",
        OutOfMemory => "free some memory",
        _ => "check the path",
    }
}

/// Quotes text from a file for a message: escaped, so it stays one line, and cut short.
pub(crate) fn quoted(text: &str) -> String {
    const LONGEST: usize = 80;
    let shown: String = text.chars().take(LONGEST).collect();
    let cut = if shown.len() < text.len() { "..." } else { "" };
    format!("`{}{cut}`", shown.escape_debug())
}

/// Another program's message, with each run of blank space as one space.
pub(crate) fn one_line(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}
