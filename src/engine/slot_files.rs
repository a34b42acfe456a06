//! What a caller can do with a slot: look at it, save it, restore it and erase it.

use std::path::Path;

use kiln_base::files::{self, FileKind};
use kiln_base::{Error, Result};

use crate::prefix_cache::OwnedPrefix;
use crate::state_format::{MAGIC, MAX_CHECKPOINTS};
use crate::{Engine, Event, Prompt, Request, SlotStatus};

/// The size of what was saved or restored.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub tokens: usize,
    pub bytes: u64,
}

impl Engine {
    /// These calls wait for the step in progress. A model that only embeds has no slots.
    pub fn slots(&self) -> Result<Vec<SlotStatus>> {
        match self.info().generates {
            true => self.between_steps(|scheduler| scheduler.slot_statuses()),
            false => Ok(Vec::new()),
        }
    }

    /// Writes the sequence that a slot remembers to a file that only its owner can read. An empty
    /// slot gives an empty file.
    pub fn save_slot(&self, id: usize, path: &Path) -> Result<Transfer> {
        if size(path) > 0 && !files::starts_with(path, MAGIC) {
            let fault = "that file exists, and is not a saved slot; give another name";
            return Err(Error::Input(fault.into()));
        }
        let prefix = self.between_steps(move |scheduler| scheduler.remembered(id))?;
        let export = || self.export_state(prefix.clone(), MAX_CHECKPOINTS, Vec::new());
        let is_whole = |tokens: &[u32]| tokens.len() == prefix.tokens.len();
        let saved = match export()? {
            Some(saved) if is_whole(&saved.tokens) => Some(saved),
            None if is_whole(&[]) => None,
            // The prefix cache has given the state up.
            _ => self.compute(id, prefix.clone()).and_then(|()| export())?,
        };
        files::replace_as(FileKind::Private, path, |out| {
            let written = saved.iter().try_for_each(|saved| saved.write(out));
            written.map_err(Error::io("write", path))
        })?;
        Ok(Transfer {
            tokens: saved.map_or(0, |saved| saved.tokens.len()),
            bytes: size(path),
        })
    }

    /// Makes a slot remember the sequence in a file, and puts its state into the prefix cache. A
    /// state from another device or cache type is computed again.
    pub fn restore_slot(&self, id: usize, path: &Path) -> Result<Transfer> {
        let mut prefix = OwnedPrefix::default();
        if size(path) > 0 || !path.is_file() {
            let (saved, scales) = self.read_state(path)?;
            (prefix.scales, prefix.tokens) = (scales.clone(), saved.tokens.clone());
            if saved.tokens.len() > self.info().context || !self.import_state(saved, scales)? {
                self.compute(id, prefix.clone())?;
            }
        }
        let (tokens, bytes) = (prefix.tokens.len(), size(path));
        self.between_steps(move |scheduler| scheduler.remember(id, prefix))?;
        Ok(Transfer { tokens, bytes })
    }

    /// Forgets a slot's sequence, in memory and on disk, and returns the number of its tokens.
    pub fn erase_slot(&self, id: usize) -> Result<usize> {
        let (erased, shared) = self.between_steps(move |scheduler| scheduler.erase_slot(id))?;
        let count = erased.tokens.len();
        self.erase_from_disk(erased, shared);
        Ok(count)
    }

    fn compute(&self, id: usize, prefix: OwnedPrefix) -> Result<()> {
        if prefix
            .tokens
            .iter()
            .any(|&token| crate::media::is_media(token))
        {
            return Err(Error::Input(
                "the slot's state would have to be computed again, and its pictures or sounds are \
                 not kept; send its prompt again"
                    .into(),
            ));
        }
        let mut events = self.stream(Request {
            prompt: Prompt::Tokens(prefix.tokens),
            adapter_scales: Some(prefix.scales),
            slot: Some(id),
            max_tokens: Some(0),
            overflow: Some(crate::Overflow::Stop),
            ..Request::default()
        })?;
        events.try_for_each(|event| match event {
            Event::Failed(error) => Err(error),
            _ => Ok(()),
        })
    }
}

fn size(path: &Path) -> u64 {
    path.metadata().map_or(0, |file| file.len())
}
