//! Writes prefixes to the disk, on a thread that asks the engine for their state a little at a time.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::time::{Duration, SystemTime};

use kiln_base::files::{self, FileKind};
use kiln_base::{Error, Result};
use kiln_ir::PAGE;

use super::space::Space;
use super::{Folder, Names};
use crate::Engine;
use crate::link::{EngineStatus, spawn};
use crate::prefix_cache::{OwnedPrefix, Prefix, PrefixCache};
use crate::runtime::{Exported, Runtime};
use crate::state_format::Saved;

/// If the disk is this many prefixes behind, further ones are not written.
const MAX_PENDING: usize = 256;
/// The engine exports about this much between two steps, which bounds the delay to its replies.
const BYTES_PER_FETCH: usize = 32 << 20;
/// This many of a conversation's first checkpoints are kept as fresh as its last. They are those of
/// its preamble and its first message.
const FIRST_CHECKPOINTS: usize = 2;
/// More than a file has besides its pages, its recurrent state and its tokens.
const HEADER_BYTES: usize = 4096;

/// The engine's end of the thread.
pub struct DiskWriter {
    orders: SyncSender<Order>,
    fetches: Receiver<Fetch>,
}

enum Order {
    Write {
        prefix: OwnedPrefix,
        with_checkpoint: bool,
    },
    /// Deletes the files of a prefix, except those of its first `spared` tokens.
    Erase { prefix: OwnedPrefix, spared: usize },
    /// The sender is dropped once the earlier orders are done.
    Flush(Sender<()>),
}

#[derive(Clone, Copy)]
enum Part {
    Block(usize),
    Checkpoint,
}

/// The thread's request for the first few of some parts of a prefix.
struct Fetch {
    prefix: Arc<OwnedPrefix>,
    parts: Vec<Part>,
    reply: Sender<Vec<Exported>>,
}

struct WriterThread {
    folder: Arc<Folder>,
    fetches: Sender<Fetch>,
    status: Arc<EngineStatus>,
}

impl DiskWriter {
    pub(super) fn start(folder: Arc<Folder>, status: Arc<EngineStatus>) -> Result<Self> {
        let ((orders, inbox), (sender, fetches)) =
            (mpsc::sync_channel(MAX_PENDING), mpsc::channel());
        let thread = WriterThread {
            folder,
            fetches: sender,
            status,
        };
        spawn("kiln-disk-cache", move || thread.run(inbox))?;
        Ok(Self { orders, fetches })
    }

    /// Offers a prefix that has just gone into the prefix cache.
    pub fn offer(&self, prefix: Prefix, with_checkpoint: bool) {
        if prefix.tokens.len() >= PAGE {
            let prefix = prefix.to_owned();
            let _ = self.orders.try_send(Order::Write {
                prefix,
                with_checkpoint,
            });
        }
    }

    /// Answers the thread, if it is waiting for state, and says whether it was.
    pub fn feed(&self, runtime: &mut Runtime, cache: &PrefixCache) -> bool {
        (self
            .fetches
            .try_recv()
            .map(|fetch| fetch.answer(runtime, cache)))
        .is_ok()
    }

    /// Waits until all that was offered is on the disk.
    pub fn finish(self, runtime: &mut Runtime, cache: &PrefixCache) {
        drop(self.orders);
        (self.fetches.iter()).for_each(|fetch| fetch.answer(runtime, cache));
    }
}

impl Engine {
    /// Waits until the cache on disk, if there is one, has caught up with the requests that have
    /// ended. Dropping the engine does so too.
    pub fn flush_disk_cache(&self) {
        self.await_disk(None);
    }

    pub(crate) fn erase_from_disk(&self, prefix: OwnedPrefix, spared: usize) {
        self.await_disk(Some(Order::Erase { prefix, spared }));
    }

    /// Unlike the engine's thread, this one can wait for room in the queue.
    fn await_disk(&self, order: Option<Order>) {
        if self.0.disk.is_some()
            && let Ok(Some(orders)) =
                self.between_steps(|it| Some(it.disk.as_ref()?.orders.clone()))
        {
            let (sender, done) = mpsc::channel();
            order
                .into_iter()
                .chain([Order::Flush(sender)])
                .for_each(|it| drop(orders.send(it)));
            let _ = done.recv();
        }
    }
}

impl Fetch {
    /// Sends nothing if the prefix cache has dropped the state since.
    fn answer(self, runtime: &mut Runtime, cache: &PrefixCache) {
        let (mut exported, mut bytes) = (Vec::new(), 0);
        let origin = cache.origin(cache.find(self.prefix.borrow()));
        for part in self.parts {
            let state = match (part, origin) {
                (Part::Block(index), Some(origin)) if index < origin.len / PAGE => {
                    runtime.export_block(origin.snapshot, index)
                }
                (Part::Checkpoint, Some(origin)) if origin.len == self.prefix.tokens.len() => {
                    runtime.export_checkpoint(origin)
                }
                _ => break,
            };
            let Ok(state) = state else { break };
            bytes += state.bytes();
            exported.push(state);
            if bytes >= BYTES_PER_FETCH {
                break;
            }
        }
        let _ = self.reply.send(exported);
    }
}

impl WriterThread {
    fn run(self, orders: Receiver<Order>) {
        // The limit may be lower than it was.
        Space::scan(&self.folder).claim(0, SystemTime::now());
        let mut has_failed = false;
        for order in orders {
            match order {
                Order::Write {
                    prefix,
                    with_checkpoint,
                } => {
                    let outcome = self.write(&Arc::new(prefix), with_checkpoint);
                    if let (Err(error), false) = (&outcome, has_failed) {
                        tracing::warn!("warning: the cache on disk is not being filled: {error}");
                    }
                    has_failed = outcome.is_err();
                }
                Order::Erase { prefix, spared } => {
                    self.erase(&self.folder.names(prefix.borrow()), spared)
                }
                Order::Flush(done) => drop(done),
            }
        }
    }

    fn write(&self, prefix: &Arc<OwnedPrefix>, with_checkpoint: bool) -> Result<()> {
        let (folder, names) = (&*self.folder, self.folder.names(prefix.borrow()));
        let (len, now) = (prefix.tokens.len(), SystemTime::now());
        // A file is of no use without the blocks before it, so later ones count as a little older.
        let time = |end: usize| now - Duration::from_micros(end as u64);
        let describe = |part| match part {
            Part::Block(index) => (names.block(index), index * PAGE..(index + 1) * PAGE),
            Part::Checkpoint => (names.checkpoint(len), len - 1..len),
        };
        let blocks = (0..names.blocks())
            .filter(|_| folder.has_blocks)
            .map(Part::Block);
        let mut missing: Vec<_> = blocks
            .chain(with_checkpoint.then_some(Part::Checkpoint))
            .collect();
        missing.retain(|&part| {
            let (name, tokens) = describe(part);
            !folder.touch(&name, time(tokens.end))
        });
        if with_checkpoint {
            for len in names
                .checkpoints(&folder.listing())
                .into_iter()
                .take(FIRST_CHECKPOINTS)
            {
                folder.touch(&names.checkpoint(len), time(len));
            }
        }
        while !missing.is_empty() {
            let (states, mut space) = (self.fetch(prefix, &missing), Space::scan(folder));
            if states.is_empty() {
                break;
            }
            for (part, state) in missing.drain(..states.len()).zip(states) {
                let (name, tokens) = describe(part);
                let (path, time) = (folder.path.join(&name), time(tokens.end));
                // The files that this prefix has already must not make way for its later ones.
                if !space.claim((state.bytes() + HEADER_BYTES) as u64, time) {
                    return Ok(());
                }
                let saved = Saved {
                    model: name,
                    layout: folder.layout.clone(),
                    tokens: prefix.tokens[tokens].into(),
                    state,
                    checkpoints: Vec::new(),
                };
                files::replace_as(FileKind::PrivateCache, &path, |out| {
                    saved.write(out).map_err(Error::io("write", &path))
                })?;
                folder.touch(&saved.model, time);
            }
        }
        Ok(())
    }

    fn fetch(&self, prefix: &Arc<OwnedPrefix>, parts: &[Part]) -> Vec<Exported> {
        let (reply, answer) = mpsc::channel();
        let (prefix, parts) = (prefix.clone(), parts.into());
        let _ = self.fetches.send(Fetch {
            prefix,
            parts,
            reply,
        });
        self.status.wake();
        answer.recv().unwrap_or_default()
    }

    fn erase(&self, names: &Names, spared: usize) {
        let checkpoints = names.checkpoints(&self.folder.listing());
        let checkpoints = checkpoints
            .into_iter()
            .filter(|&len| len > spared)
            .map(|len| names.checkpoint(len));
        let blocks = (spared / PAGE..names.blocks()).map(|index| names.block(index));
        blocks
            .chain(checkpoints)
            .for_each(|name| self.folder.remove(&name));
    }
}
