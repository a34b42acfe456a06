//! A picture or a sound as a user gave it: a file's bytes, not yet decoded.

use std::fmt;
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MediaKind {
    Image,
    Audio,
}

/// Clones share the bytes.
#[derive(Clone, PartialEq, Eq)]
pub struct Media {
    pub kind: MediaKind,
    pub bytes: Arc<[u8]>,
    /// What to call it in an error, if it came from a file.
    pub name: Option<Arc<str>>,
}

impl MediaKind {
    /// The type of its part in a message, as chat templates know it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Image => "image",
            Self::Audio => "audio",
        }
    }

    pub fn plural(self) -> &'static str {
        match self {
            Self::Image => "pictures",
            Self::Audio => "sound",
        }
    }
}

impl Media {
    pub fn new(kind: MediaKind, bytes: impl Into<Arc<[u8]>>) -> Self {
        let (bytes, name) = (bytes.into(), None);
        Self { kind, bytes, name }
    }
}

impl fmt::Debug for Media {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} of {} bytes", self.kind.name(), self.bytes.len())
    }
}
