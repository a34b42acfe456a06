//! Decodes the media of prompts, and lays them out.

use std::cell::RefCell;
use std::sync::{Arc, Mutex};

use kiln_base::media::{Media, MediaKind};
use kiln_base::{Cause, Error, Result, lock};
use kiln_text::{MediaLayouts, MediaPiece};
use sha2::{Digest, Sha256};

use super::MAX_FILES;
use super::item::{MediaItem, PromptFile};
use super::prompt::{PromptMedia, picture_rows};
use super::recent::{Decoded, RecentFiles};
use crate::models::projectors::{Projector, TokenLimits, Tower};
use crate::plan;

/// By default it reads no media.
#[derive(Default)]
pub struct MediaReader {
    /// A projector that was found, and not asked for, is no reason to refuse text. So its fault waits
    /// for the first picture.
    projector: Option<Result<Arc<Projector>>>,
    /// A hash of what rows depend on besides their file.
    seed: Sha256,
    pub(crate) recent: Mutex<RecentFiles>,
    /// A small file may decode to hundreds of megabytes, so files take turns.
    turn: Mutex<()>,
}

/// The media of one prompt, as they are laid out.
pub struct Reading<'a> {
    reader: &'a MediaReader,
    most_rows: usize,
    laid_out: RefCell<Tally>,
    /// The files that were only checked for damage have the same bounds.
    checked: RefCell<Tally>,
}

#[derive(Default)]
struct Tally {
    files: Vec<PromptFile>,
    damaged: usize,
}

impl MediaReader {
    pub fn new(projector: Result<Projector>, limits: TokenLimits) -> Self {
        let fingerprint = projector
            .as_ref()
            .map_or(0, |it| plan::fingerprint(it.gguf()));
        let bounds = [limits.least, limits.most].map(|it| it.unwrap_or(0));
        Self {
            seed: Sha256::new_with_prefix(format!("{fingerprint} {bounds:?} ")),
            projector: Some(projector.map(Arc::new)),
            ..Self::default()
        }
    }

    pub fn projector(&self) -> Option<&Arc<Projector>> {
        self.projector.as_ref()?.as_ref().ok()
    }

    pub fn tower(&self, kind: MediaKind) -> Result<&Tower> {
        let projector = self.projector.as_ref().map(Result::as_ref).transpose();
        let tower = projector
            .map_err(Error::clone)?
            .and_then(|it| it.tower(kind));
        tower.ok_or(Cause::NoProjector { kind }.into())
    }

    /// Starts a prompt, whose media may have `most_rows` together.
    pub fn reading(&self, most_rows: usize) -> Reading<'_> {
        Reading {
            reader: self,
            most_rows,
            laid_out: RefCell::default(),
            checked: RefCell::default(),
        }
    }

    fn decode(&self, media: &Media, admit: &dyn Fn(usize) -> Result<()>) -> Result<Decoded> {
        let tower = self.tower(media.kind)?;
        let hash = self.seed.clone().chain_update(media.kind.name());
        let digest = hash.chain_update(&media.bytes).finalize().into();
        if let Some(decoded) = lock(&self.recent).recall(digest) {
            return Ok(decoded);
        }
        let _turn = lock(&self.turn);
        if let Some(decoded) = lock(&self.recent).recall(digest) {
            return Ok(decoded);
        }
        let decoded = match tower.process(&media.bytes, admit) {
            Ok(processed) => Ok(Arc::new(MediaItem::new(media.kind, digest, processed))),
            Err(Error::Input(fault)) => Err(fault),
            Err(error) => return Err(error),
        };
        Ok(lock(&self.recent).keep(digest, decoded))
    }
}

impl Reading<'_> {
    /// Finds the files' rows in the prompt that they were laid out for.
    pub fn finish(self, tokens: &[u32]) -> PromptMedia {
        PromptMedia::new(tokens, self.laid_out.into_inner().files)
    }

    /// Decodes a file, if it fits after those of `tally`.
    fn add(&self, tally: &mut Tally, media: &Media) -> Result<Decoded> {
        if tally.files.len() + tally.damaged == MAX_FILES {
            let fault = format!("the prompt has over {MAX_FILES} pictures and sounds; give fewer");
            return Err(Error::Input(fault));
        }
        let earlier: usize = tally.files.iter().map(|file| file.item.len).sum();
        let admit = |rows: usize| match earlier + rows {
            tokens if tokens > self.most_rows => Err(Error::from(Cause::PromptTooLong {
                tokens,
                pictures: picture_rows(tally.files.iter())
                    + rows * usize::from(media.kind == MediaKind::Image),
                context: self.most_rows,
                input: None,
                can_grow: true,
            })),
            _ => Ok(()),
        };
        let decoded = self.reader.decode(media, &admit)?;
        match &decoded {
            Ok(item) => {
                admit(item.len)?;
                let (item, bytes) = (item.clone(), media.bytes.clone());
                tally.files.push(PromptFile { item, bytes });
            }
            Err(_) => tally.damaged += 1,
        }
        Ok(decoded)
    }
}

impl MediaLayouts for Reading<'_> {
    fn placeholder(&self, kind: MediaKind) -> Result<&str> {
        Ok(self.reader.tower(kind)?.placeholder())
    }

    fn layout(&self, media: &Media) -> Result<Vec<MediaPiece>> {
        let mut tally = self.laid_out.borrow_mut();
        let number = tally.files.len() + 1;
        let item = self.add(&mut tally, media)?.map_err(|fault| {
            Error::Input(match &media.name {
                Some(name) => format!("{name}: {fault}"),
                None => format!("the prompt's file {number}: {fault}"),
            })
        })?;
        Ok(item.pieces())
    }

    fn damage(&self, media: &Media) -> Result<Option<String>> {
        Ok(self.add(&mut self.checked.borrow_mut(), media)?.err())
    }
}
