//! Brings a prompt's state from the disk into the prefix cache, on the request's own thread.

use std::sync::{Arc, Mutex};

use kiln_base::files;
use kiln_base::lock;
use kiln_ir::PAGE;

use super::{Folder, Names};
use crate::Engine;
use crate::prefix_cache::Prefix;
use crate::runtime::Exported;
use crate::state_format::Saved;

pub struct DiskReader {
    folder: Arc<Folder>,
    /// Only one prefix is read at a time, which bounds the memory, and lets requests with the same
    /// one share the work.
    turn: Mutex<()>,
}

impl DiskReader {
    pub(super) fn new(folder: Arc<Folder>) -> Self {
        let turn = Mutex::default();
        Self { folder, turn }
    }

    /// Gives the engine as much of `prefix` as the disk has, if that is at least a page more than
    /// the engine has. A failure only leaves more to compute.
    pub fn recall(&self, engine: &Engine, prefix: Prefix) {
        if prefix.tokens.len() < PAGE {
            return;
        }
        let (folder, listing) = (&*self.folder, self.folder.listing());
        let names = folder.names(prefix);
        let is_stored =
            |&index: &usize| !folder.has_blocks || listing.contains(&names.block(index));
        let blocks = (0..names.blocks()).take_while(is_stored).count();
        let mut lengths = match folder.needs_checkpoints {
            true => names.checkpoints(&listing),
            false => (1..=blocks).map(|count| count * PAGE).collect(),
        };
        lengths.retain(|len| len / PAGE <= blocks);
        let Some(&longest) = lengths.last() else {
            return;
        };
        let known = || {
            let prefix = prefix.to_owned();
            engine.between_steps(move |it| it.cache.find(prefix.borrow()).len)
        };
        let is_worthwhile = || known().is_ok_and(|known| known + PAGE <= longest);
        // A request that memory can serve must not wait for another's turn.
        let _turn = match self.turn.try_lock() {
            Ok(turn) => turn,
            Err(_) if is_worthwhile() => lock(&self.turn),
            Err(_) => return,
        };
        if is_worthwhile()
            && let Some((len, state)) = folder.assemble(&names, &lengths)
        {
            let saved = Saved {
                model: String::new(),
                layout: folder.layout.clone(),
                tokens: prefix.tokens[..len].into(),
                state,
                checkpoints: Vec::new(),
            };
            let outcome = engine.import_state(saved, prefix.scales.clone());
            tracing::debug!(len, ?outcome, "read a prefix from the disk");
        }
    }
}

impl Folder {
    /// Reads the state at the longest of `lengths` whose files are all sound. It reads on past a
    /// damaged block, so that all of them are deleted now, and written again after this request.
    fn assemble(&self, names: &Names, lengths: &[usize]) -> Option<(usize, Exported)> {
        let wanted = if self.has_blocks {
            lengths.last()? / PAGE
        } else {
            0
        };
        let blocks: Vec<_> = (0..wanted)
            .map(|index| self.read(&names.block(index)))
            .collect();
        let sound = blocks.iter().take_while(|block| block.is_some()).count();
        let is_reached = |len: &usize| sound == wanted || len / PAGE <= sound;
        let (reached, cut_off) = lengths.split_at(lengths.partition_point(is_reached));
        // The checkpoints past a damaged block are not read, and may well be damaged too.
        if self.needs_checkpoints {
            cut_off
                .iter()
                .for_each(|&len| self.remove(&names.checkpoint(len)));
        }
        let mut lengths = reached.iter().rev();
        let (len, checkpoint) = match self.needs_checkpoints {
            true => {
                lengths.find_map(|&len| Some((len, Some(self.read(&names.checkpoint(len))?))))?
            }
            false => (*lengths.next()?, None),
        };
        let parts = blocks
            .into_iter()
            .take(len / PAGE)
            .flatten()
            .chain(checkpoint);
        Some((len, parts.reduce(Exported::append)?))
    }

    /// Reads a file, and deletes it if it is damaged.
    fn read(&self, name: &str) -> Option<Exported> {
        let bytes = files::map(&self.path.join(name)).ok();
        let saved = bytes.as_ref().and_then(|bytes| Saved::read(bytes).ok());
        let saved = saved.filter(|saved| saved.model == name);
        if bytes.is_some_and(|_| saved.is_none()) {
            tracing::warn!(
                "warning: a file of the cache on disk was damaged, and has been dropped"
            );
            self.remove(name);
        }
        Some(saved?.state)
    }
}
