//! The families of towers, by their values of `clip.projector_type`.

mod gemma3;
mod gemma4_audio;
mod gemma4_vision;
mod lfm2;
mod pixtral;
mod qwen25;
mod qwen3;
mod qwen3_asr;
mod siglip;
mod smolvlm;
mod voxtral;

use kiln_base::media::MediaKind::{self, Audio, Image};
use kiln_base::{Error, Result, quoted};

use super::Processor;
use super::file::ProjectorFile;
use crate::models::net::Net;

pub struct Family {
    /// Gives the file's tensors the form in which `lower` reads them.
    pub rearrange: fn(&mut ProjectorFile) -> Result<()>,
    pub lower: fn(&mut Net, &ProjectorFile) -> Result<Processor>,
}

const FAMILIES: &[(&str, MediaKind, Family)] = &[
    ("gemma3", Image, gemma3::FAMILY),
    ("gemma4a", Audio, gemma4_audio::FAMILY),
    ("gemma4v", Image, gemma4_vision::FAMILY),
    ("idefics3", Image, smolvlm::FAMILY),
    ("lfm2", Image, lfm2::FAMILY),
    ("pixtral", Image, pixtral::FAMILY),
    ("qwen2.5vl_merger", Image, qwen25::FAMILY),
    ("qwen3a", Audio, qwen3_asr::FAMILY),
    ("qwen3vl_merger", Image, qwen3::FAMILY),
    ("voxtral", Audio, voxtral::FAMILY),
];

pub fn find(name: &str, kind: MediaKind) -> Result<&'static Family> {
    let of_kind = || FAMILIES.iter().filter(|family| family.1 == kind);
    let found = of_kind().find(|family| family.0 == name);
    found.map(|family| &family.2).ok_or_else(|| {
        Error::Unsupported(format!(
            "the projector {} is not supported for {}; use a model with one of these: {}",
            quoted(name),
            kind.plural(),
            Vec::from_iter(of_kind().map(|family| family.0)).join(", ")
        ))
    })
}

/// Files from before May 2025 have the names of the MLP's two layers the wrong way round, which shows
/// in their shapes.
fn unswap_feed_forward(file: &mut ProjectorFile) -> Result<()> {
    let width = file.tensor("v.blk.0.ln1.weight")?.len();
    let (cols, rows) = file.tensor("v.blk.0.ffn_down.weight")?.shape();
    if cols == width && rows != width {
        let swap = |name: String| match name.contains(".ffn_up.") {
            _ if !name.starts_with("v.blk.") => name,
            true => name.replace(".ffn_up.", ".ffn_down."),
            false => name.replace(".ffn_down.", ".ffn_up."),
        };
        let tensors = std::mem::take(&mut file.tensors).into_iter();
        file.tensors = tensors.map(|(name, tensor)| (swap(name), tensor)).collect();
    }
    Ok(())
}
