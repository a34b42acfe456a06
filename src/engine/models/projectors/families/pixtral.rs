//! Pixtral (Agrawal et al., 2024), which Mistral 3 follows with a learned merger of patches.

use kiln_base::Result;
use kiln_ir::{NormKind, Pairs, Unary};

use super::Family;
use crate::models::blocks::{AxialRope, EncoderLayer};
use crate::models::net::Net;
use crate::models::projectors::Processor;
use crate::models::projectors::file::ProjectorFile;
use crate::models::projectors::sizing::Sizing;
use crate::models::projectors::vision::{Markers, Vision};

pub const FAMILY: Family = Family {
    rearrange: |_| Ok(()),
    lower,
};

const MARKERS: Markers = Markers {
    line_break: "[IMG_BREAK]",
    ..Markers::around("[IMG]", "", "[IMG_END]")
};

fn lower(net: &mut Net, _: &ProjectorFile) -> Result<Processor> {
    let merge = net.source.count_or("spatial_merge_size", 1)?;
    let edge = net.side_or("preproc_image_size", net.side_or("image_size", 0)?)?;
    let vision = Vision {
        sizing: Sizing::Shrink(edge),
        ..Vision::read(net, merge, MARKERS)?
    };
    let layer = EncoderLayer {
        norm: NormKind::Rms,
        activation: match net.source.metadata.get("clip.use_gelu")? {
            Some(true) => Unary::GeluErf,
            _ => Unary::Silu,
        },
        rope: Some(AxialRope {
            pairs: Pairs::Adjacent,
            alternates: true,
            ..AxialRope::ROWS_FIRST
        }),
        ..EncoderLayer::VIT
    };

    let x = vision.embed(net)?;
    let x = net.rms_norm(x, "v.pre_ln")?;
    let x = net.layers(x, |net, x| net.encoder_layer(x, layer))?;
    let x = if net.has("mm.patch_merger") {
        let x = net.rms_norm(x, "mm.input_norm")?;
        let x = net.interleave_groups(x, merge * merge)?;
        net.linear(x, "mm.patch_merger")?
    } else {
        net.stack_groups(x, merge * merge)?
    };
    let x = net.gelu_mlp(x, ["mm.1", "mm.2"])?;
    // This is a copy of the text model's own embedding of the token.
    let _ = net.source.tensor("v.token_embd.img_break");
    net.give_embeddings(x)?;
    vision.done()
}
