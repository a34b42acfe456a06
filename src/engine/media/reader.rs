//! Decodes the media of prompts, and remembers the latest, with their rows.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use kiln_base::media::{Media, MediaKind};
use kiln_base::{Cause, Error, Result, lock};
use kiln_text::{MediaLayouts, MediaPiece};
use sha2::{Digest, Sha256};

use super::item::MediaItem;
use super::prompt::PromptMedia;
use crate::models::projectors::{Projector, TokenLimits, Tower};
use crate::plan;

/// The most files in one prompt.
pub const MAX_FILES: usize = 256;
/// The rows of the latest files are kept up to this size. An older one is usually in the prefix cache.
const CACHE_BYTES: usize = 256 << 20;

/// By default it reads no media.
#[derive(Default)]
pub struct MediaReader {
    /// A projector that was found, and not asked for, is no reason to refuse text. So its fault waits
    /// for the first picture.
    projector: Option<Result<Arc<Projector>>>,
    /// A hash of what rows depend on besides their file.
    seed: Sha256,
    /// The least recently used comes first.
    recent: Mutex<VecDeque<(Arc<MediaItem>, usize)>>,
    /// A small file may decode to hundreds of megabytes, so files take turns.
    turn: Mutex<()>,
}

/// The media of one prompt, as they are laid out.
pub struct Reading<'a> {
    reader: &'a MediaReader,
    items: RefCell<Vec<Arc<MediaItem>>>,
    most_rows: usize,
    /// The rows of the files that were checked for damage, which `most_rows` bounds too.
    checked_rows: Cell<usize>,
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
            items: RefCell::default(),
            most_rows,
            checked_rows: Cell::new(0),
        }
    }

    fn recall(&self, digest: [u8; 32]) -> Option<Arc<MediaItem>> {
        let mut recent = lock(&self.recent);
        let index = recent.iter().position(|(item, _)| item.digest == digest)?;
        let entry = recent.remove(index)?;
        recent.push_back(entry.clone());
        Some(entry.0)
    }

    fn item(&self, media: &Media, admit: &dyn Fn(usize) -> Result<()>) -> Result<Arc<MediaItem>> {
        let tower = self.tower(media.kind)?;
        let hash = self.seed.clone().chain_update(media.kind.name());
        let digest = hash.chain_update(&media.bytes).finalize().into();
        let recall = || {
            self.recall(digest)
                .map(|item| admit(item.len).map(|()| item))
        };
        if let Some(item) = recall() {
            return item;
        }
        let _turn = lock(&self.turn);
        if let Some(item) = recall() {
            return item;
        }
        let item = Arc::new(MediaItem::new(
            media.kind,
            digest,
            tower.process(&media.bytes, admit)?,
        ));

        let graph = &tower.program.graph;
        let width: usize = graph
            .outputs()
            .iter()
            .map(|it| graph[it.value].width())
            .sum();
        let mut recent = lock(&self.recent);
        recent.push_back((item.clone(), 4 * width * item.len));
        while recent.len() > MAX_FILES
            || recent.len() > 1 && recent.iter().map(|it| it.1).sum::<usize>() > CACHE_BYTES
        {
            recent.pop_front();
        }
        Ok(item)
    }
}

impl Reading<'_> {
    /// Finds the files' rows in the prompt that they were laid out for.
    pub fn finish(self, tokens: &[u32]) -> PromptMedia {
        PromptMedia::new(tokens, self.items.into_inner())
    }

    /// Decodes a file, if its rows fit after the `earlier` ones.
    fn item_after(&self, earlier: usize, media: &Media) -> Result<Arc<MediaItem>> {
        self.reader.item(media, &|rows| match earlier + rows {
            tokens if tokens > self.most_rows => Err(Error::from(Cause::PromptTooLong {
                tokens,
                context: self.most_rows,
                input: None,
                can_grow: true,
            })),
            _ => Ok(()),
        })
    }
}

impl MediaLayouts for Reading<'_> {
    fn placeholder(&self, kind: MediaKind) -> Result<&str> {
        Ok(self.reader.tower(kind)?.placeholder())
    }

    fn layout(&self, media: &Media) -> Result<Vec<MediaPiece>> {
        let mut items = self.items.borrow_mut();
        if items.len() == MAX_FILES {
            let fault = format!("the prompt has over {MAX_FILES} pictures and sounds; give fewer");
            return Err(Error::Input(fault));
        }
        let earlier = items.iter().map(|item| item.len).sum();
        let item = self
            .item_after(earlier, media)
            .map_err(|error| match (error, &media.name) {
                (Error::Input(fault), Some(name)) => Error::Input(format!("{name}: {fault}")),
                (Error::Input(fault), None) => {
                    Error::Input(format!("the prompt's file {}: {fault}", items.len() + 1))
                }
                (error, _) => error,
            })?;
        items.push(item.clone());
        Ok(item.pieces())
    }

    fn damage(&self, media: &Media) -> Result<Option<String>> {
        match self.item_after(self.checked_rows.get(), media) {
            Ok(item) => self.checked_rows.update(|rows| rows + item.len),
            Err(Error::Input(fault)) => return Ok(Some(fault)),
            Err(error) => return Err(error),
        }
        Ok(None)
    }
}
