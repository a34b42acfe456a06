//! Pictures and sounds on their way through the engine.
//!
//! The caller's thread decodes a file and lays it out in the prompt. Each of its rows gets a
//! *pseudo-token* there: an id outside every vocabulary that is hashed from the file's content. So the
//! prefix cache, saved states and the disk key a prompt by its media without knowing of them. The
//! engine's thread runs the projector, and only for a file whose rows a step is going to need.

mod encoder;
mod item;
mod prompt;
mod reader;
mod recent;

use std::path::Path;

use kiln_base::media::{Media, MediaKind};
use kiln_base::{Error, Result, files};
use kiln_media::{Format, MAX_FILE_BYTES};

pub use encoder::Encoder;
pub use item::is_media;
pub use prompt::{MediaFeed, PromptMedia};
pub use reader::{MediaReader, Reading};
#[cfg(test)]
pub(crate) use recent::RecentFiles;

/// The most files in one prompt, before any old turn is dropped.
const MAX_FILES: usize = 4096;

/// Takes bytes for the kind of media that they are.
pub fn identify(bytes: Vec<u8>) -> Result<Media> {
    let kind = match kiln_media::identify(&bytes)? {
        Format::Picture => MediaKind::Image,
        Format::Sound => MediaKind::Audio,
    };
    Ok(Media::new(kind, bytes))
}

/// Reads a file, which may be a pipe, for the kind of media that it is.
pub fn read(path: &Path) -> Result<Media> {
    let name = kiln_base::one_line(&path.display().to_string());
    // One byte more is enough for the decoders to refuse it.
    let bytes = files::read_at_most(path, MAX_FILE_BYTES + 1)?;
    let media = identify(bytes).map_err(|error| Error::Input(format!("{name}: {error}")))?;
    let name = Some(name.into());
    Ok(Media { name, ..media })
}
