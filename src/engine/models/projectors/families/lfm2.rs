//! LFM2-VL (Liquid AI, 2025): SigLIP 2 at the picture's own shape, with tiles beside it for a large
//! one, then pixel unshuffle and an MLP.

use kiln_base::Result;
use kiln_ir::{NormKind, Normalize};
use kiln_media::Filter;

use super::{Family, siglip};
use crate::models::net::Net;
use crate::models::projectors::Processor;
use crate::models::projectors::file::ProjectorFile;
use crate::models::projectors::sizing::{Area, Sizing};
use crate::models::projectors::vision::{Markers, Vision};

pub const FAMILY: Family = Family {
    rearrange: |_| Ok(()),
    lower,
};

const MARKERS: Markers = Markers {
    tile: |row, column| format!("<|img_row_{row}_col_{column}|>"),
    after_tiles: "<|img_thumbnail|>",
    ..Markers::around("<image>", "<|image_start|>", "<|image_end|>")
};
/// The vocabulary names the tiles up to this row and column.
const MAX_TILES: usize = 10;

fn lower(net: &mut Net, file: &ProjectorFile) -> Result<Processor> {
    let merge = net.source.count("projector.scale_factor")?;
    let mut vision = Vision::read(net, merge, MARKERS)?;
    vision.filter = match net.source.get("image_resize_algo")?.unwrap_or("bilinear") {
        "bilinear" => Filter::Bilinear,
        "bicubic" => Filter::Bicubic,
        "lanczos" => Filter::Lanczos,
        _ => return Err(net.source.bad_key("image_resize_algo", "is not known")),
    };
    let most = net
        .source
        .count_or("preproc_max_tiles", MAX_TILES)?
        .min(MAX_TILES);
    // Only Ollama's files have these two keys.
    let tokens = |key| net.source.optional_count(key);
    vision.sizing = Sizing::Grid {
        area: Area {
            least: tokens("min_image_tokens")?.unwrap_or(64) * vision.unit().pow(2),
            most: tokens("max_image_tokens")?.unwrap_or(256) * vision.unit().pow(2),
        },
        side: net.side_or("preproc_tile_size", 512)?,
        count: [net.source.count_or("preproc_min_tiles", 2)?.min(most), most],
        tolerance: (net.source.number("preproc_max_pixels_tolerance")?).map_or(2.0, f64::from),
    };

    let x = siglip::encode(net, file, &mut vision)?;
    let mut x = net.stack_groups(x, merge * merge)?;
    if net.has("mm.input_norm") {
        // This norm has PyTorch's default epsilon, and not the tower's.
        let plain = net.plain_norm(NormKind::Layer)?;
        x = net.norm(x, "mm.input_norm", Normalize { eps: 1e-5, ..plain })?;
    }
    let x = net.gelu_mlp(x, ["mm.1", "mm.2"])?;
    net.give_embeddings(x)?;
    vision.done()
}
