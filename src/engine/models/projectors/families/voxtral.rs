//! Voxtral (Liu et al., 2025): Whisper's encoder (Radford et al., 2022) on each 30 seconds, and an MLP
//! over every four of its positions.

use kiln_base::Result;
use kiln_ir::Unary;

use super::Family;
use crate::models::blocks::EncoderLayer;
use crate::models::net::Net;
use crate::models::projectors::Processor;
use crate::models::projectors::audio::{Audio, Markers, Transcription};
use crate::models::projectors::file::ProjectorFile;

pub const FAMILY: Family = Family {
    rearrange: |_| Ok(()),
    lower,
};

const MARKERS: Markers = Markers {
    placeholder: "[AUDIO]",
    open: "[BEGIN_AUDIO]",
    close: "",
};

fn lower(net: &mut Net, file: &ProjectorFile) -> Result<Processor> {
    let mut audio = Audio {
        stack: net.source.count("projector.stack_factor")?,
        transcription: Transcription::Voxtral,
        ..Audio::read(net, MARKERS)?
    };
    let x = audio.subsample(net, |net, index, x| {
        let x = net.kernel(x, &format!("a.conv1d.{}", index + 1))?;
        net.map(x.apply(Unary::GeluErf))
    })?;
    let x = audio.add_places(net, file, x)?;
    let x = net.layers(x, |net, x| net.encoder_layer(x, EncoderLayer::WHISPER))?;
    let x = net.layer_norm(x, "a.post_ln")?;
    let x = match audio.stack {
        1 => x,
        stack => net.stack_groups(x, stack)?,
    };
    let x = net.gelu_mlp(x, ["mm.a.mlp.1", "mm.a.mlp.2"])?;
    net.give_embeddings(x)?;
    audio.done()
}
