//! Gemma 4's vision tower: Gemma's layers with 2D RoPE, on a picture that is scaled to fill a budget
//! of tokens, and average pooling.

use kiln_base::Result;
use kiln_ir::{NormKind, Unary};

use super::Family;
use crate::models::blocks::{AxialRope, EncoderLayer};
use crate::models::net::Net;
use crate::models::projectors::Processor;
use crate::models::projectors::file::{ProjectorFile, bad_tensor};
use crate::models::projectors::sizing::Sizing;
use crate::models::projectors::vision::{Markers, Places, Vision};

pub const FAMILY: Family = Family { rearrange, lower };

const MARKERS: Markers = Markers::around("<|image|>", "<|image>", "<image|>");
const TOKENS: usize = 280;
/// The text models of these widths, E2B and E4B, read a picture causally. No key says so.
const CAUSAL_WIDTHS: [usize; 2] = [1536, 2560];

const LAYER: EncoderLayer = EncoderLayer {
    norm: NormKind::Rms,
    activation: Unary::Gelu,
    rope: Some(AxialRope {
        base: 100.0,
        columns_first: true,
        ..AxialRope::ROWS_FIRST
    }),
    is_windowed: false,
};

/// Each half of a head has a RoPE of its own. With the two middle quarters swapped in queries and in
/// keys, which changes no score, that is one RoPE of the whole head.
fn rearrange(file: &mut ProjectorFile) -> Result<()> {
    let name = "v.blk.0.attn_q_norm.weight";
    let head = file.tensor(name)?.len();
    if !head.is_multiple_of(4) {
        return Err(bad_tensor(name, "has the wrong shape"));
    }
    let quarters = [0, 2, 1, 3].map(|quarter| quarter * head / 4..(quarter + 1) * head / 4);
    let order = Vec::from_iter(quarters.into_iter().flatten());
    for part in ["q", "k", "q_norm", "k_norm"] {
        let suffix = format!(".attn_{part}.weight");
        file.change(["v.blk.", &suffix], |it| it.permuted(order.clone()))?;
    }
    Ok(())
}

fn lower(net: &mut Net, file: &ProjectorFile) -> Result<Processor> {
    let merge = net.source.count_or("projector.scale_factor", 3)?;
    let mut vision = Vision::read(net, merge, MARKERS)?;
    vision.sizing = Sizing::Fill(TOKENS * vision.unit().pow(2));
    // The model itself goes on to map 0..1 to -1..1.
    vision.mean = [0, 1, 2].map(|it| vision.mean[it] + vision.std[it] / 2.0);
    vision.std = vision.std.map(|std| std / 2.0);

    let x = vision.embed(net)?;
    let x = vision.add_places(net, file, x, Places::Axes)?;
    let x = net.layers(x, |net, x| net.encoder_layer(x, LAYER))?;
    let x = net.average_groups(x, merge * merge)?;
    let mut x = net.map(x * (net.width(x) as f32).sqrt())?;
    if let Some(bias) = net.optional_param("v.std_bias")? {
        let scale = net.param("v.std_scale")?;
        x = net.map((x - bias) * scale)?;
    }
    let x = net.unweighted_norm(x)?;
    let x = net.linear(x, "mm.input_projection")?;
    vision.is_span = !CAUSAL_WIDTHS.contains(&net.width(x));
    net.give_embeddings(x)?;
    vision.done()
}
