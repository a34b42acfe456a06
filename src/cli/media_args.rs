//! The flags for a model's projector, and for the pictures and sounds of a prompt.

use std::path::{Path, PathBuf};

use kiln_base::media::{Media, MediaKind};
use kiln_base::{Error, Result};
use kiln_engine::media;
use kiln_engine::models::projectors::TokenLimits;

use super::options::between;
use crate::load::{MediaOptions, ProjectorChoice};

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Pictures and sound")]
pub struct ProjectorArgs {
    /// The model's projector (also -mm) [default: the one that is stored with it, or beside it]
    #[arg(long, value_name = "FILE")]
    mmproj: Option<PathBuf>,
    /// Neither fetch nor use a projector
    #[arg(long, alias = "no-mmproj-auto", conflicts_with = "mmproj")]
    no_mmproj: bool,
    /// Scale a picture down to at most this many tokens [default: the model's own limit]
    #[arg(long, value_name = "N", value_parser = between(1, 1 << 20))]
    image_max_tokens: Option<usize>,
    /// Scale one up to at least this many, in a model whose pictures vary in size
    #[arg(long, value_name = "N", value_parser = between(1, 1 << 20), hide_short_help = true)]
    image_min_tokens: Option<usize>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Pictures and sound")]
pub struct MediaArgs {
    /// A picture for the prompt: JPEG, PNG, WebP, GIF or BMP; repeat it for more
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    /// A sound for the prompt: WAV, MP3, FLAC or Ogg
    #[arg(long, value_name = "FILE")]
    audio: Vec<PathBuf>,
    /// Either, for a prompt that mixes them in an order of its own
    #[arg(long, value_name = "FILE", conflicts_with_all = ["image", "audio"])]
    media: Vec<PathBuf>,
}

impl ProjectorArgs {
    pub fn options(&self) -> MediaOptions {
        MediaOptions {
            projector: match &self.mmproj {
                Some(path) => ProjectorChoice::File(path.clone()),
                None if self.no_mmproj => ProjectorChoice::None,
                None => ProjectorChoice::Own,
            },
            limits: TokenLimits {
                least: self.image_min_tokens,
                most: self.image_max_tokens,
            },
            is_needed: None,
        }
    }
}

impl MediaArgs {
    /// Reads the files: the pictures first, as the models that take both were trained.
    pub fn read(&self) -> Result<Vec<Media>> {
        let images = self
            .image
            .iter()
            .map(|path| read_as(MediaKind::Image, path));
        let sounds = self
            .audio
            .iter()
            .map(|path| read_as(MediaKind::Audio, path));
        let others = self.media.iter().map(|path| media::read(path));
        images.chain(sounds).chain(others).collect()
    }
}

fn read_as(kind: MediaKind, path: &Path) -> Result<Media> {
    let media = media::read(path)?;
    let name = media.name.as_deref().unwrap_or_default();
    match media.kind {
        own if own == kind => Ok(media),
        MediaKind::Image => Err(Error::Input(format!(
            "{name} is a picture; give it with --image"
        ))),
        MediaKind::Audio => Err(Error::Input(format!(
            "{name} is a sound; give it with --audio"
        ))),
    }
}
