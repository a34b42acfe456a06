//! The SHA-256 by which Ollama names a blob.

use std::fmt;

use kiln_base::{Error, Result, quoted};
use sha2::{Digest as _, Sha256};

/// It is 64 hexadecimal digits in lower case, so it is safe in a path and in a URL.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Digest(String);

impl Digest {
    pub fn parse(text: &str) -> Result<Self> {
        let digits = ["sha256:", "sha256-"].map(|prefix| text.strip_prefix(prefix));
        let is_hex = |it: &&str| it.len() == 64 && it.bytes().all(|b| b.is_ascii_hexdigit());
        let digits = digits.into_iter().flatten().find(is_hex).ok_or_else(|| {
            let text = quoted(text);
            Error::Input(format!(
                "{text} is not a digest; give sha256: and 64 hexadecimal digits"
            ))
        })?;
        Ok(Self(digits.to_ascii_lowercase()))
    }

    pub(crate) fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self::from(Sha256::new_with_prefix(bytes))
    }

    pub(crate) fn hex(&self) -> &str {
        &self.0
    }

    pub(crate) fn file_name(&self) -> String {
        format!("sha256-{}", self.0)
    }
}

impl From<Sha256> for Digest {
    fn from(hasher: Sha256) -> Self {
        Self(format!("{:x}", hasher.finalize()))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "sha256:{}", self.0)
    }
}
