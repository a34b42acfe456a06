//! Idefics3 (Laurençon et al., 2024) and SmolVLM (Marafioti et al., 2025): SigLIP on tiles and on an
//! overview, pixel shuffle, and one linear layer.

use kiln_base::Result;
use kiln_media::Filter;

use super::{Family, siglip, unswap_feed_forward};
use crate::models::net::Net;
use crate::models::projectors::Processor;
use crate::models::projectors::file::ProjectorFile;
use crate::models::projectors::sizing::Sizing;
use crate::models::projectors::vision::{Markers, Vision};

pub const FAMILY: Family = Family {
    rearrange: unswap_feed_forward,
    lower,
};

const MARKERS: Markers = Markers {
    tile: |row, column| format!("<fake_token_around_image><row_{row}_col_{column}>"),
    after_tile_row: "\n",
    after_tiles: "\n",
    before_whole: "<fake_token_around_image><global-img>",
    ..Markers::around("<image>", "", "<fake_token_around_image>")
};

fn lower(net: &mut Net, file: &ProjectorFile) -> Result<Processor> {
    let merge = net.source.count("projector.scale_factor")?;
    let side = net.side_or("image_size", 0)?;
    // Older files lack the key. Every published model has four tiles along the longest edge.
    let edge = net.side_or("preproc_image_size", 4 * side)?;
    let mut vision = Vision {
        filter: Filter::Lanczos,
        sizing: Sizing::Tiles { side, edge },
        ..Vision::read(net, merge, MARKERS)?
    };
    let x = siglip::encode(net, file, &mut vision)?;
    let x = net.stack_groups(x, merge * merge)?;
    let x = net.linear(x, "mm.model.fc")?;
    net.give_embeddings(x)?;
    vision.done()
}
