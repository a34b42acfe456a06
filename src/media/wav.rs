//! Mends the lengths in a WAV file's header. A program that writes to a pipe, or while it records,
//! cannot go back to fill them in.

use std::io::{Cursor, Read};

use crate::chunks;

/// Such programs put zero or a number near 2^31 or 2^32 for the length.
const MIN_PLACEHOLDER: usize = 0x7000_0000;

/// The file with its format, its samples and their true length, and no other chunks. Gives `None`
/// if it is damaged or cut short.
pub fn normalize(file: &[u8]) -> Option<impl Read + Send + Sync> {
    let format = chunks::riff(file, b"fmt ")?.content()?;
    let data = chunks::riff(file, b"data")?;
    let length = |bytes: &[u8], at: usize| {
        Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
    };
    // RF64 keeps the length in a chunk of its own.
    let len = match chunks::riff(file, b"ds64") {
        Some(lengths) => length(lengths.rest, 8)?,
        None => data.len,
    };
    let finished = length(file, 4)? == file.len() - 8;
    let samples = match len {
        0 if !finished => data.rest,
        MIN_PLACEHOLDER.. => data.rest,
        _ => data.rest.get(..len)?,
    };
    let header = [
        b"RIFF\xff\xff\xff\xffWAVEfmt ",
        &(format.len() as u32).to_le_bytes()[..],
        format,
        &[0][..format.len() % 2],
        b"data",
        &(samples.len() as u32).to_le_bytes(),
    ];
    Some(Cursor::new(header.concat()).chain(samples))
}
