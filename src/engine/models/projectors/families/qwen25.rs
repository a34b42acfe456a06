//! Qwen2.5-VL (Bai et al., 2025): a picture at its own size, attention within windows in most layers,
//! and an MLP over each 2 by 2 patches.

use kiln_base::Result;
use kiln_ir::{NormKind, Unary};

use super::{Family, unswap_feed_forward};
use crate::models::blocks::{AxialRope, EncoderLayer};
use crate::models::net::Net;
use crate::models::projectors::Processor;
use crate::models::projectors::file::{ProjectorFile, TowerTensor};
use crate::models::projectors::sizing::{Area, Sizing};
use crate::models::projectors::vision::{Markers, Vision};

pub const FAMILY: Family = Family {
    rearrange: |file| unswap_feed_forward(file).and_then(|()| add_frames(file)),
    lower,
};

const MARKERS: Markers = Markers::around(
    "<|vision_start|><|image_pad|><|vision_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
);
const MOST_TOKENS: usize = 16_384;

/// The patch embedding has a kernel for each of two frames of a video. A picture is both frames.
pub fn add_frames(file: &mut ProjectorFile) -> Result<()> {
    let second = file.tensor("v.patch_embd.weight.1")?;
    file.tensors.remove("v.patch_embd.weight.1");
    file.change(["v.patch_embd", ".weight"], |first| {
        let second = Some(second.clone()).filter(|it| it.dims == first.dims)?;
        Some(TowerTensor::derived(&first.dims.clone(), move || {
            let pairs = first.floats().into_iter().zip(second.floats());
            pairs.map(|(a, b)| a + b).collect()
        }))
    })
}

/// The preprocessing of all Qwen's towers. Without keys, a picture gets at least `least` tokens.
pub fn vision(net: &Net, least: usize) -> Result<Vision> {
    let vision = Vision::read(net, net.source.count_or("spatial_merge_size", 2)?, MARKERS)?;
    let pixels = |key, tokens| net.source.count_or(key, tokens * vision.unit().pow(2));
    Ok(Vision {
        sizing: Sizing::Area(Area {
            least: pixels("image_min_pixels", least)?,
            most: pixels("image_max_pixels", MOST_TOKENS)?,
        }),
        has_grid_positions: true,
        ..vision
    })
}

fn lower(net: &mut Net, _: &ProjectorFile) -> Result<Processor> {
    let mut vision = vision(net, 4)?;
    let units = (net.side_or("window_size", 112)? / vision.unit()).max(1);
    vision.window = Some(units * vision.merge);

    let x = vision.embed(net)?;
    let x = net.layers(x, |net, x| {
        let layer = EncoderLayer {
            norm: NormKind::Rms,
            activation: Unary::Silu,
            rope: Some(AxialRope::ROWS_FIRST),
            is_windowed: net.source.pattern("n_wa_pattern", 8)?,
        };
        net.encoder_layer(x, layer)
    })?;
    let x = net.rms_norm(x, "v.post_ln")?;
    let x = net.stack_groups(x, vision.merge.pow(2))?;
    let x = net.gelu_mlp(x, ["mm.0", "mm.2"])?;
    net.give_embeddings(x)?;
    vision.done()
}
