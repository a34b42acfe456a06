//! The file that holds a sequence's computed state. Numbers are little-endian.
//!
//! ```text
//! file       = "KILNSTAT", u32 version, bytes model, bytes layout, bytes tokens (u32 each), state,
//!              [u64 checkpoint count, checkpoints], u32 CRC-32 of all that
//! checkpoint = u64 length in tokens, state
//! state      = u64 group count, groups, bytes recurrent state
//! group      = u64 index of its first page, u64 page count, bytes for each page
//! bytes      = u64 length, content
//! ```
//!
//! Version 2 has the part in brackets, and version 1, which is written whenever there is no
//! checkpoint, does not. Pages and recurrent state are in a backend's own form, which `layout` names.
//! Any backend can read the rest.

use std::io::{self, Write};

use crate::runtime::{Exported, GroupPages};

pub const MAGIC: &[u8; 8] = b"KILNSTAT";
/// A file has no more, which bounds the work of restoring it.
pub const MAX_CHECKPOINTS: usize = 8;

pub struct Saved {
    pub model: String,
    pub layout: String,
    /// There is at least one.
    pub tokens: Vec<u32>,
    pub state: Exported,
    /// What going on from shorter lengths needs, besides the lasting pages of `state`.
    pub checkpoints: Vec<(usize, Exported)>,
}

impl Saved {
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut out = StateWriter(out, crc32fast::Hasher::new());
        let version: u32 = if self.checkpoints.is_empty() { 1 } else { 2 };
        out.raw(MAGIC)?;
        out.raw(&version.to_le_bytes())?;
        out.bytes(self.model.as_bytes())?;
        out.bytes(self.layout.as_bytes())?;
        out.bytes(&Vec::from_iter(
            self.tokens.iter().flat_map(|it| it.to_le_bytes()),
        ))?;
        out.state(&self.state)?;
        if version == 2 {
            out.number(self.checkpoints.len())?;
        }
        for (len, state) in &self.checkpoints {
            out.number(*len)?;
            out.state(state)?;
        }
        out.0.write_all(&out.1.finalize().to_le_bytes())
    }

    /// Parses a file. The error completes a sentence that starts with the file's name.
    pub fn read(bytes: &[u8]) -> Result<Self, &'static str> {
        let damaged = "is damaged; delete it, and it will be computed again";
        let rest = bytes.strip_prefix(MAGIC).ok_or(damaged)?;
        let (version, rest) = rest.split_first_chunk().ok_or(damaged)?;
        let version @ (1 | 2) = u32::from_le_bytes(*version) else {
            return Err("needs a newer Kiln; update, or delete it");
        };
        let (body, checksum) = rest.split_last_chunk::<4>().ok_or(damaged)?;
        if crc32fast::hash(&bytes[..bytes.len() - 4]) != u32::from_le_bytes(*checksum) {
            return Err(damaged);
        }
        StateReader(body).saved(version).ok_or(damaged)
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

    fn state(&mut self, state: &Exported) -> io::Result<()> {
        self.number(state.groups.len())?;
        for group in &state.groups {
            self.number(group.first)?;
            self.number(group.pages.len())?;
            group.pages.iter().try_for_each(|page| self.bytes(page))?;
        }
        self.bytes(&state.slot)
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

    fn state(&mut self) -> Option<Exported> {
        let groups = self.list(|it| {
            let first = it.number()?;
            let pages = it.list(|it| it.bytes().map(Vec::from))?;
            Some(GroupPages { first, pages })
        })?;
        let slot = self.bytes()?.into();
        Some(Exported { groups, slot })
    }

    fn saved(mut self, version: u32) -> Option<Saved> {
        let model = String::from_utf8(self.bytes()?.into()).ok()?;
        let layout = String::from_utf8(self.bytes()?.into()).ok()?;
        let (tokens @ [_, ..], []) = self.bytes()?.as_chunks() else {
            return None;
        };
        let state = self.state()?;
        let checkpoints = match version {
            1 => Vec::new(),
            _ => self.list(|it| {
                let len = it.number().filter(|len| (1..tokens.len()).contains(len))?;
                Some((len, it.state()?))
            })?,
        };
        (self.0.is_empty() && checkpoints.len() <= MAX_CHECKPOINTS).then(|| Saved {
            model,
            layout,
            tokens: tokens.iter().copied().map(u32::from_le_bytes).collect(),
            state,
            checkpoints,
        })
    }
}
