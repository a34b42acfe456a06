//! Qwen3-ASR (Qwen Team, 2026): three 2D convolutions on each second alone, and Whisper's layers on
//! windows of eight seconds.

use kiln_base::Result;
use kiln_ir::Unary;
use kiln_media::SAMPLE_RATE;

use super::Family;
use crate::models::blocks::EncoderLayer;
use crate::models::net::Net;
use crate::models::projectors::Processor;
use crate::models::projectors::audio::{Audio, Axes, Markers, Padding, Transcription};
use crate::models::projectors::file::ProjectorFile;

pub const FAMILY: Family = Family {
    rearrange: |_| Ok(()),
    lower,
};

const MARKERS: Markers = Markers {
    placeholder: "<|audio_start|><|audio_pad|><|audio_end|>",
    open: "<|audio_start|>",
    close: "<|audio_end|>",
};

fn lower(net: &mut Net, file: &ProjectorFile) -> Result<Processor> {
    let mut audio = Audio {
        padding: Padding::ZeroFrames {
            least: SAMPLE_RATE / 2,
        },
        chunk: 100,
        chunks_per_pass: 8,
        strides: &[2, 2, 2],
        axes: Axes::FrequencyTime,
        transcription: Transcription::Qwen,
        ..Audio::read(net, MARKERS)?
    };
    let x = audio.subsample(net, |net, index, x| {
        let x = net.kernel(x, &format!("a.conv2d.{}", index + 1))?;
        net.map(x.apply(Unary::GeluErf))
    })?;
    let x = net.linear(x, "a.conv_out")?;
    let x = audio.add_places(net, file, x)?;
    let x = net.layers(x, |net, x| net.encoder_layer(x, EncoderLayer::WHISPER))?;
    let x = net.layer_norm(x, "a.post_ln")?;
    let x = net.gelu_mlp(x, ["mm.a.mlp.1", "mm.a.mlp.2"])?;
    net.give_embeddings(x)?;
    audio.done()
}
