//! A prompt's computed state in a file. Numbers are little-endian.
//!
//! ```text
//! file  = "KILNSTAT", u32 version, bytes model, bytes layout, bytes tokens (u32 each),
//!         u64 group count, groups, bytes recurrent state, u32 CRC-32 of all that
//! group = u64 index of its first page, u64 page count, bytes for each page
//! bytes = u64 length, content
//! ```
//!
//! Pages and recurrent state are in a backend's own form, which `layout` names. Any backend can
//! read the rest.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use kiln_base::{Cause, Error, Result, files};

use super::Engine;
use super::scheduler::Scheduler;
use crate::compile::Compiled;
use crate::plan;
use crate::runtime::{Exported, GroupPages};

const MAGIC: &[u8; 8] = b"KILNSTAT";
const VERSION: u32 = 1;

/// A file that carries one entry of the prefix cache from run to run.
pub struct StateFile {
    path: PathBuf,
    /// The tokens whose state the file has, if that is in a layout that this engine can read.
    tokens: Vec<u32>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Restored {
    /// There is no file yet.
    Nothing,
    State {
        tokens: usize,
    },
    /// The state is for another device, cache type or version, and has to be computed again.
    TokensOnly {
        tokens: usize,
    },
}

struct Saved {
    model: String,
    layout: String,
    tokens: Vec<u32>,
    state: Exported,
}

/// Returns a string that identifies the weights and the adapters.
pub(super) fn identity(model: &Compiled) -> String {
    format!(
        "{:08x}{}",
        plan::fingerprint(&model.gguf),
        model.adapter_key()
    )
}

impl StateFile {
    /// Puts what the file holds into the engine's prefix cache.
    pub fn open(engine: &Engine, path: &Path) -> Result<(Self, Restored)> {
        let mut file = Self {
            path: path.into(),
            tokens: Vec::new(),
        };
        // `mktemp` leaves an empty file.
        if path
            .metadata()
            .map_or(true, |it| it.is_file() && it.len() == 0)
        {
            let folder = files::folder_of(path);
            folder.read_dir().map_err(Error::io("open", folder))?;
            return Ok((file, Restored::Nothing));
        }
        let refuse = |fault: &str| Error::Input(format!("{} {fault}", path.display()));
        let bytes = files::map(path)?;
        if !bytes.starts_with(MAGIC) {
            return Err(Cause::NotAPromptCache { path: path.into() }.into());
        }
        let saved = Saved::read(&bytes).map_err(refuse)?;
        if saved.model != engine.0.identity {
            return Err(Cause::ForeignPromptCache { path: path.into() }.into());
        }
        let tokens = saved.tokens.clone();
        let is_usable = engine.between_steps(move |Scheduler { runtime, cache, .. }| {
            let snapshot = (saved.layout == runtime.state_layout())
                .then(|| runtime.import(saved.state, saved.tokens.len()));
            let snapshot = snapshot.flatten();
            (snapshot.map(|snapshot| cache.insert(runtime, saved.tokens, snapshot))).is_some()
        })?;
        let count = tokens.len();
        if !is_usable {
            return Ok((file, Restored::TokensOnly { tokens: count }));
        }
        file.tokens = tokens;
        Ok((file, Restored::State { tokens: count }))
    }

    /// Stores the state of as many of the first `tokens` as the prefix cache has.
    pub fn save(&self, engine: &Engine, mut tokens: Vec<u32>) -> Result<()> {
        let (model, stored) = (engine.0.identity.clone(), self.tokens.clone());
        let saved = engine.between_steps(move |Scheduler { runtime, cache, .. }| {
            let origin = cache.origin(cache.find(&tokens))?;
            tokens.truncate(origin.len);
            let state = (tokens != stored).then(|| runtime.export(origin))?;
            Some(state.map(|state| Saved {
                model,
                layout: runtime.state_layout(),
                tokens,
                state,
            }))
        })?;
        let Some(saved) = saved.transpose()? else {
            return Ok(());
        };
        files::replace(&self.path, |out| {
            saved.write(out).map_err(Error::io("write", &self.path))
        })
    }
}

impl Saved {
    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut out = StateWriter(out, crc32fast::Hasher::new());
        out.raw(MAGIC)?;
        out.raw(&VERSION.to_le_bytes())?;
        out.bytes(self.model.as_bytes())?;
        out.bytes(self.layout.as_bytes())?;
        out.bytes(&Vec::from_iter(
            self.tokens.iter().flat_map(|it| it.to_le_bytes()),
        ))?;
        out.number(self.state.groups.len())?;
        for group in &self.state.groups {
            out.number(group.first)?;
            out.number(group.pages.len())?;
            group.pages.iter().try_for_each(|page| out.bytes(page))?;
        }
        out.bytes(&self.state.slot)?;
        out.0.write_all(&out.1.finalize().to_le_bytes())
    }

    /// Parses a file. The error completes a sentence that starts with the file's name.
    fn read(bytes: &[u8]) -> Result<Self, &'static str> {
        let damaged = "is damaged; delete it, and it will be computed again";
        let rest = bytes.strip_prefix(MAGIC).ok_or(damaged)?;
        let (version, rest) = rest.split_first_chunk().ok_or(damaged)?;
        if u32::from_le_bytes(*version) != VERSION {
            return Err("needs a newer Kiln; update, or delete it");
        }
        let (body, checksum) = rest.split_last_chunk::<4>().ok_or(damaged)?;
        if crc32fast::hash(&bytes[..bytes.len() - 4]) != u32::from_le_bytes(*checksum) {
            return Err(damaged);
        }
        StateReader(body).saved().ok_or(damaged)
    }
}

struct StateWriter<'a>(&'a mut dyn Write, crc32fast::Hasher);

impl StateWriter<'_> {
    fn raw(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.1.update(bytes);
        self.0.write_all(bytes)
    }

    fn number(&mut self, number: usize) -> io::Result<()> {
        self.raw(&(number as u64).to_le_bytes())
    }

    fn bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.number(bytes.len())?;
        self.raw(bytes)
    }
}

/// Every item consumes bytes, so a corrupt count cannot allocate more than the file's size.
struct StateReader<'a>(&'a [u8]);

impl<'a> StateReader<'a> {
    fn number(&mut self) -> Option<usize> {
        let bytes = self.0.split_off(..8)?.try_into().ok()?;
        u64::from_le_bytes(bytes).try_into().ok()
    }

    fn bytes(&mut self) -> Option<&'a [u8]> {
        let len = self.number()?;
        self.0.split_off(..len)
    }

    fn list<T>(&mut self, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        (0..self.number()?).map(|_| item(self)).collect()
    }

    fn saved(mut self) -> Option<Saved> {
        let model = String::from_utf8(self.bytes()?.into()).ok()?;
        let layout = String::from_utf8(self.bytes()?.into()).ok()?;
        let (tokens @ [_, ..], []) = self.bytes()?.as_chunks() else {
            return None;
        };
        let groups = self.list(|it| {
            let first = it.number()?;
            let pages = it.list(|it| it.bytes().map(Vec::from))?;
            Some(GroupPages { first, pages })
        })?;
        let slot = self.bytes()?.into();
        self.0.is_empty().then(|| Saved {
            model,
            layout,
            tokens: tokens.iter().copied().map(u32::from_le_bytes).collect(),
            state: Exported { groups, slot },
        })
    }
}
