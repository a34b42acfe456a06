//! A picture's or a sound's file, and a projector's header: each through preprocessing to its rows.

use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use kiln_base::{Error, Result};
use kiln_cpu::CpuOptions;
use kiln_engine::media::{self, Encoder, MediaReader};
use kiln_engine::models::projectors::{Projector, TokenLimits};
use kiln_engine::runtime::DeviceSet;
use kiln_formats::gguf::{Gguf, Metadata};
use kiln_text::{MediaLayouts, MediaPiece};

use super::{FILLER, Reached, data, files_in, put, temporary_folder};

/// These keep the honest work of one input small.
const LIMITS: TokenLimits = TokenLimits {
    least: None,
    most: Some(20),
};
const MAX_ROWS: usize = 400;
const MAX_BYTES: usize = 64 << 20;

/// With this setting, the input is a test projector's keys alone. Nearly any change to the table of
/// tensors is refused, so whole headers seldom get as far as preprocessing.
const ONLY_KEYS: u8 = 0x80;

static PROJECTORS: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let files = files_in(&data("media")).into_iter();
    files
        .filter(|path| path.to_string_lossy().ends_with(".mmproj.gguf"))
        .collect()
});

/// It has a tower for each kind of media.
static READER: LazyLock<MediaReader> = LazyLock::new(|| {
    MediaReader::new(
        Projector::open(&data("media/gemma4-audio.mmproj.gguf"), LIMITS, true),
        LIMITS,
    )
});

pub fn run_file(_: u8, bytes: &[u8], reached: &mut Reached) -> Result<()> {
    let media = media::identify(bytes.into())?;
    *reached = Reached::Parsed;
    let layout = READER.reading(MAX_ROWS).layout(&media);
    // A decoder's panic is caught, and worded so.
    assert!(
        !layout
            .as_ref()
            .is_err_and(|it| it.to_string().contains("crashed"))
    );
    layout.map(|_| *reached = Reached::Used)
}

pub fn file_seeds(_: &[PathBuf]) -> Vec<(u8, Vec<u8>)> {
    let files = ["pictures", "sounds"].map(|it| files_in(&data("media-files").join(it)));
    let files = files.concat().into_iter().flat_map(fs::read);
    let files = files.filter(|bytes| media::identify(bytes.clone()).is_ok());
    files.map(|bytes| (0, bytes)).collect()
}

pub fn run_projector(settings: u8, input: &[u8], reached: &mut Reached) -> Result<()> {
    let folder = temporary_folder();
    let gguf = match settings & ONLY_KEYS {
        0 => Gguf::open_any(&put(
            folder.path(),
            "mmproj",
            &[input, &FILLER, &FILLER].concat(),
        ))?,
        _ => {
            let path = &PROJECTORS[usize::from(settings & !ONLY_KEYS) % PROJECTORS.len()];
            let mut gguf = Gguf::open_any(path)?;
            gguf.metadata = Metadata::decode(input, path)?;
            gguf
        }
    };
    let reader = MediaReader::new(Ok(Projector::new(gguf, LIMITS, true)?), LIMITS);
    *reached = Reached::Parsed;
    let projector = reader.projector().expect("it has opened");
    if Encoder::memory(projector) > MAX_BYTES {
        return Err(Error::Input("the projector is too large to try".into()));
    }
    let devices = Arc::new(DeviceSet::cpu(CpuOptions::with_threads(1)));
    let mut encoder = Encoder::new(projector.clone(), devices);
    for file in ["media/small.png", "media/short.wav"] {
        let file = media::read(&data(file))?;
        if reader.tower(file.kind).is_ok() {
            let (reading, mut tokens) = (reader.reading(MAX_ROWS), Vec::new());
            for piece in reading.layout(&file)? {
                if let MediaPiece::Rows(ids) = piece {
                    tokens.extend(ids);
                }
            }
            let placed = reading.finish(&tokens);
            let encoded = encoder.encode(&placed);
            // The filler's numbers may well overflow, which shows only after a step.
            if encoded
                .as_ref()
                .err()
                .is_none_or(|it| it.to_string().contains("not finite"))
            {
                *reached = Reached::Used;
            }
            encoded?;
            placed.feed(&tokens, 0);
        }
    }
    Ok(())
}

pub fn projector_seeds(_: &[PathBuf]) -> Vec<(u8, Vec<u8>)> {
    let seeds = (0..).zip(&*PROJECTORS).flat_map(|(index, path)| {
        let gguf = Gguf::open_any(path).expect("a test projector");
        let header = gguf.headers().collect::<Vec<_>>().concat();
        [(0, header), (ONLY_KEYS | index, gguf.metadata.encode())]
    });
    seeds.collect()
}
