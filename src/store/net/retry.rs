//! Retries a request after a transient failure, with exponential backoff.

use std::thread;
use std::time::Duration;

use kiln_base::progress::Progress;
use kiln_base::{Error, Result};

/// The most retries in a row that may make no progress.
const RETRIES: u32 = 4;
/// The hub counts requests in windows of this many seconds. A longer wait is left to the user.
const MAX_WAIT_SECONDS: u64 = 300;

pub enum RequestFailure {
    Fatal(Error),
    /// A failure that may pass, at once or after the wait that the server names. The cause comes
    /// without a remedy.
    Transient {
        cause: String,
        wait_seconds: u64,
    },
    /// A transfer broke after making progress, so the count of retries starts again: a large file
    /// gets through a connection that drops any number of times.
    Interrupted(String),
}

impl RequestFailure {
    pub fn fatal(message: String) -> Self {
        Self::Fatal(Error::Hub(message))
    }

    pub fn transient(cause: String) -> Self {
        Self::Transient {
            cause,
            wait_seconds: 0,
        }
    }
}

impl From<Error> for RequestFailure {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

pub(super) fn check_cancelled(progress: &dyn Progress) -> Result<()> {
    match progress.is_cancelled() {
        true => Err(Error::Hub(
            "the download was cancelled; start it again to resume it".into(),
        )),
        false => Ok(()),
    }
}

/// Repeats `attempt` until it succeeds or the retries run out. The wait starts at `pause` and
/// doubles, on top of any that the server names. `variable` chooses the server.
pub(super) fn with_backoff<T>(
    pause: Duration,
    variable: &str,
    progress: &dyn Progress,
    mut attempt: impl FnMut() -> Result<T, RequestFailure>,
) -> Result<T> {
    let mut retries = 0;
    loop {
        check_cancelled(progress)?;
        let mut wait = 0;
        let cause = match attempt() {
            Ok(value) => return Ok(value),
            Err(RequestFailure::Fatal(error)) => return Err(error),
            Err(RequestFailure::Transient {
                cause,
                wait_seconds: seconds,
            }) if seconds > MAX_WAIT_SECONDS => {
                return Err(Error::Hub(format!(
                    "{cause}; run this again in {seconds} s"
                )));
            }
            Err(RequestFailure::Transient {
                cause,
                wait_seconds: seconds,
            }) => {
                wait = seconds;
                cause
            }
            Err(RequestFailure::Interrupted(cause)) => {
                retries = 0;
                cause
            }
        };
        if retries == RETRIES {
            return Err(Error::Hub(format!(
                "{cause}; check the network, the proxy and {variable}, then run this again"
            )));
        } else if wait > 0 {
            progress.notice(&format!("{cause}; retrying in {wait} s"));
        } else if retries == 0 {
            progress.notice(&format!("{cause}; retrying"));
        }
        thread::sleep(Duration::from_secs(wait) + pause * (1 << retries));
        retries += 1;
    }
}
