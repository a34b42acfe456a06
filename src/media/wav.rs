//! Reads a WAV file's header. Symphonia's reader takes neither the lengths that programs leave when
//! they write to a pipe, nor more channels than it has names for.

use kiln_base::Result;
use symphonia::core::codecs::audio::{AudioCodecId, well_known as codecs};

use crate::chunks;
use crate::fault::{damaged, unsupported};
use crate::identify::Container;

/// A program that cannot go back to fill in the length puts zero, or a number near 2^31 or 2^32.
const MIN_PLACEHOLDER: usize = 0x7000_0000;

const INTEGER: usize = 1;
const FLOAT: usize = 3;
const A_LAW: usize = 6;
const MU_LAW: usize = 7;
/// The encoding is further on, at the start of a GUID.
const EXTENSIBLE: usize = 0xfffe;

pub struct Wav<'a> {
    pub codec: AudioCodecId,
    pub rate: u32,
    pub channels: usize,
    pub frame_bytes: usize,
    /// Whole frames of interleaved samples.
    pub data: &'a [u8],
}

impl<'a> Wav<'a> {
    pub fn parse(file: &'a [u8]) -> Result<Self> {
        let damaged = || damaged(Container::Wav);
        let format = chunks::riff(file, b"fmt ").and_then(|chunk| chunk.content());
        let field = |at, len| {
            format
                .and_then(|format| number(format, at, len))
                .ok_or_else(damaged)
        };
        let encoding = match field(0, 2)? {
            EXTENSIBLE => field(24, 2)?,
            encoding => encoding,
        };
        // Samples of 12 or 20 bits fill the high end of whole bytes.
        let (channels, sample_bytes) = (field(2, 2)?, field(14, 2)?.div_ceil(8));
        let codec = match (encoding, sample_bytes) {
            (INTEGER, 1) => codecs::CODEC_ID_PCM_U8,
            (INTEGER, 2) => codecs::CODEC_ID_PCM_S16LE,
            (INTEGER, 3) => codecs::CODEC_ID_PCM_S24LE,
            (INTEGER, 4) => codecs::CODEC_ID_PCM_S32LE,
            (FLOAT, 4) => codecs::CODEC_ID_PCM_F32LE,
            (FLOAT, 8) => codecs::CODEC_ID_PCM_F64LE,
            (A_LAW, 1) => codecs::CODEC_ID_PCM_ALAW,
            (MU_LAW, 1) => codecs::CODEC_ID_PCM_MULAW,
            _ => return Err(unsupported(Container::Wav)),
        };
        let frame_bytes = channels * sample_bytes;
        // Scripts that write headers by hand often give a frame the size of one sample, which does
        // no harm. A frame that is larger than its samples has a layout that nothing defines.
        if channels == 0 || field(12, 2)? > frame_bytes {
            return Err(damaged());
        }
        let data = samples(file).ok_or_else(damaged)?;
        Ok(Self {
            codec,
            rate: field(4, 4)? as u32,
            channels,
            frame_bytes,
            data: &data[..data.len() - data.len() % frame_bytes],
        })
    }
}

fn samples(file: &[u8]) -> Option<&[u8]> {
    let data = chunks::riff(file, b"data")?;
    // RF64 keeps the length in a chunk of its own.
    let len = match chunks::riff(file, b"ds64") {
        Some(lengths) => number(lengths.rest, 8, 4)?,
        None => data.len,
    };
    let finished = number(file, 4, 4)? == file.len() - 8;
    match len {
        0 if !finished => Some(data.rest),
        MIN_PLACEHOLDER.. => Some(data.rest),
        _ => data.rest.get(..len),
    }
}

fn number(bytes: &[u8], at: usize, len: usize) -> Option<usize> {
    let digits = bytes.get(at..at + len)?.iter().rev();
    Some(digits.fold(0, |number, &digit| number << 8 | usize::from(digit)))
}
