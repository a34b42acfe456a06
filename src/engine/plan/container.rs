//! The outer form of a plan: a header, and checksummed sections. Numbers are little-endian.
//!
//! ```text
//! plan    = "KILNPLAN", u32 version, u32 section count, sections
//! section = 4-byte tag, u32 flags (1: required), u64 length, payload, u32 CRC-32 of all that
//! ```

use std::path::Path;

use kiln_base::{Result, files};

use super::faults::{damaged, needs_newer};

const MAGIC: &[u8; 8] = b"KILNPLAN";
/// Version 2 is version 1 with graphs that name their layers and outputs.
pub const VERSION: u32 = 2;
const REQUIRED: u32 = 1;
const MAX_SECTIONS: u32 = 256;
const MAX_SECTION_BYTES: usize = 256 << 20;

pub type Tag = [u8; 4];

pub struct Section<'a> {
    pub tag: Tag,
    /// A reader that does not know a required section has to refuse the plan.
    is_required: bool,
    pub payload: &'a [u8],
}

impl<'a> Section<'a> {
    pub fn required(tag: Tag, payload: &'a [u8]) -> Self {
        Self {
            tag,
            is_required: true,
            payload,
        }
    }

    pub fn skippable(tag: Tag, payload: &'a [u8]) -> Self {
        Self {
            is_required: false,
            ..Self::required(tag, payload)
        }
    }
}

pub fn is_plan(path: &Path) -> bool {
    files::starts_with(path, MAGIC)
}

pub fn encode(sections: &[Section]) -> Vec<u8> {
    let mut out = MAGIC.to_vec();
    out.extend(VERSION.to_le_bytes());
    out.extend((sections.len() as u32).to_le_bytes());
    for section in sections {
        let start = out.len();
        out.extend(section.tag);
        out.extend((u32::from(section.is_required) * REQUIRED).to_le_bytes());
        out.extend((section.payload.len() as u64).to_le_bytes());
        out.extend(section.payload);
        out.extend(crc32fast::hash(&out[start..]).to_le_bytes());
    }
    out
}

/// Returns the version, the sections whose tags are `known`, and the offset at which the last
/// section ends.
pub fn decode<'a>(
    bytes: &'a [u8],
    known: &[Tag],
    path: &Path,
) -> Result<(u32, Vec<Section<'a>>, usize)> {
    let truncated = || damaged(path, "it is truncated");
    let mut rest = bytes.strip_prefix(MAGIC).ok_or_else(truncated)?;
    let word = |rest: &mut &[u8]| chunk(rest).map(u32::from_le_bytes).ok_or_else(truncated);
    let version = word(&mut rest)?;
    if !(1..=VERSION).contains(&version) {
        return Err(needs_newer(path));
    }
    let mut sections = Vec::new();
    for _ in 0..word(&mut rest)?.min(MAX_SECTIONS) {
        let whole = rest;
        let tag = chunk(&mut rest).ok_or_else(truncated)?;
        let is_required = word(&mut rest)? & REQUIRED != 0;
        let len = chunk(&mut rest).and_then(|len| usize::try_from(u64::from_le_bytes(len)).ok());
        let payload = len
            .and_then(|len| rest.split_off(..len))
            .ok_or_else(truncated)?;
        if crc32fast::hash(&whole[..whole.len() - rest.len()]) != word(&mut rest)? {
            return Err(damaged(path, "a checksum is wrong"));
        }
        match (known.contains(&tag), payload.len()) {
            (true, ..=MAX_SECTION_BYTES) => sections.push(Section {
                tag,
                is_required,
                payload,
            }),
            (true, _) => return Err(damaged(path, "a section is over 256 MiB")),
            (false, _) if is_required => return Err(needs_newer(path)),
            (false, _) => {}
        }
    }
    Ok((version, sections, bytes.len() - rest.len()))
}

fn chunk<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}
