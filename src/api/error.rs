//! The public error.

use kiln_base::Error as Cause;
use kiln_engine::Refusal;

/// Why something failed. Its text is one line with the cause and a remedy.
///
/// Some remedies name a flag of the `kiln` command, most of which are methods of
/// [`ModelBuilder`](crate::ModelBuilder). The text may be reworded, so match on [`Error::kind`].
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is wrong, or the model is not made for this kind of request.
    Input,
    /// A prompt or a text has more tokens than the context holds.
    TooLong,
    /// A file cannot be read or written.
    Io,
    /// The file is damaged, is not a model, or needs something that Kiln lacks.
    Model,
    /// A device is missing, has too little memory, or has failed.
    Device,
    /// Hugging Face cannot be reached, or refused.
    Download,
}

impl Error {
    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    fn new(kind: ErrorKind, message: impl ToString) -> Self {
        // A path or a model can put any character into a message.
        let message = message.to_string().replace(char::is_control, " ");
        Self { kind, message }
    }

    pub(super) fn input(message: impl ToString) -> Self {
        Self::new(ErrorKind::Input, message)
    }

    // These are not `From`, which would make the private types part of the API.
    pub(super) fn of(cause: Cause) -> Self {
        let kind = match cause.kind() {
            kiln_base::ErrorKind::Input => ErrorKind::Input,
            kiln_base::ErrorKind::Io => ErrorKind::Io,
            kiln_base::ErrorKind::Model => ErrorKind::Model,
            kiln_base::ErrorKind::Device => ErrorKind::Device,
            kiln_base::ErrorKind::Hub => ErrorKind::Download,
        };
        Self::new(kind, cause)
    }

    pub(super) fn refused(refusal: Refusal) -> Self {
        let kind = match refusal {
            Refusal::Overflow { .. } => ErrorKind::TooLong,
            Refusal::Failed(_) => ErrorKind::Device,
            _ => ErrorKind::Input,
        };
        Self::new(kind, Cause::from(refusal))
    }
}
