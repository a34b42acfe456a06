//! Retries a request after a transient failure, with exponential backoff.

use std::thread;

use kiln_base::progress::Progress;
use kiln_base::{Error, Result};

use super::Hub;

/// The most retries in a row that may make no progress.
const RETRIES: u32 = 4;

pub(super) enum Failure {
    Fatal(Error),
    /// A failure that may pass. The text gives the cause, without a remedy.
    Transient(String),
    /// A transfer broke after making progress, so the count of retries starts again: a large file
    /// gets through a connection that drops any number of times.
    Interrupted(String),
}

impl Failure {
    pub fn fatal(message: String) -> Self {
        Self::Fatal(Error::Hub(message))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

impl Hub {
    pub(super) fn retry<T>(
        &self,
        progress: &dyn Progress,
        mut attempt: impl FnMut() -> Result<T, Failure>,
    ) -> Result<T> {
        let mut retries = 0;
        loop {
            let cause = match attempt() {
                Ok(value) => return Ok(value),
                Err(Failure::Fatal(error)) => return Err(error),
                Err(Failure::Transient(cause)) => cause,
                Err(Failure::Interrupted(cause)) => {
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
            thread::sleep(self.pause * (1 << retries));
            retries += 1;
        }
    }
}
