//! Retries a request after a transient failure, with exponential backoff.

use std::thread;
use std::time::Duration;

use kiln_base::progress::Progress;
use kiln_base::{Error, Result};

/// The most retries in a row that may make no progress.
const RETRIES: u32 = 4;

pub(super) enum RequestFailure {
    Fatal(Error),
    /// A failure that may pass. The text gives the cause, without a remedy.
    Transient(String),
    /// A transfer broke after making progress, so the count of retries starts again: a large file
    /// gets through a connection that drops any number of times.
    Interrupted(String),
}

impl RequestFailure {
    pub fn fatal(message: String) -> Self {
        Self::Fatal(Error::Hub(message))
    }
}

impl From<Error> for RequestFailure {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

/// Repeats `attempt` until it succeeds or the retries run out. The wait starts at `pause` and
/// doubles.
pub(super) fn with_backoff<T>(
    pause: Duration,
    progress: &dyn Progress,
    mut attempt: impl FnMut() -> Result<T, RequestFailure>,
) -> Result<T> {
    let mut retries = 0;
    loop {
        let cause = match attempt() {
            Ok(value) => return Ok(value),
            Err(RequestFailure::Fatal(error)) => return Err(error),
            Err(RequestFailure::Transient(cause)) => cause,
            Err(RequestFailure::Interrupted(cause)) => {
                retries = 0;
                cause
            }
        };
        if retries == RETRIES {
            return Err(Error::Hub(format!(
                "{cause}; check the network, the proxy and HF_ENDPOINT, then run this again"
            )));
        } else if retries == 0 {
            progress.notice(&format!("{cause}; retrying"));
        }
        thread::sleep(pause * (1 << retries));
        retries += 1;
    }
}
