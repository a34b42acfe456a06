//! Gemma 3 (Gemma Team, 2025): SigLIP on the picture stretched to a square, and average pooling.

use kiln_base::Result;
use kiln_media::Filter;

use super::{Family, siglip, unswap_feed_forward};
use crate::models::net::Net;
use crate::models::projectors::Processor;
use crate::models::projectors::file::ProjectorFile;
use crate::models::projectors::vision::{Markers, Vision};

pub const FAMILY: Family = Family { rearrange, lower };

const MARKERS: Markers = Markers::around(
    "<start_of_image>",
    "\n\n<start_of_image>",
    "<end_of_image>\n\n",
);

fn rearrange(file: &mut ProjectorFile) -> Result<()> {
    unswap_feed_forward(file)?;
    file.change(["mm.input_projection", ".weight"], |it| {
        Some(it.transposed())
    })
}

fn lower(net: &mut Net, file: &ProjectorFile) -> Result<Processor> {
    let merge = net.source.count_or("projector.scale_factor", 4)?;
    let mut vision = Vision {
        filter: Filter::Bilinear,
        is_span: true,
        ..Vision::read(net, merge, MARKERS)?
    };
    let x = siglip::encode(net, file, &mut vision)?;
    let x = net.average_groups(x, merge * merge)?;
    let x = net.rms_norm(x, "mm.soft_emb_norm")?;
    let x = net.linear(x, "mm.input_projection")?;
    net.give_embeddings(x)?;
    vision.done()
}
