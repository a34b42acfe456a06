//! SigLIP (Zhai et al., 2023), the vision transformer of SmolVLM, Gemma 3 and LFM2-VL.

use kiln_base::Result;
use kiln_ir::Value;

use crate::models::blocks::EncoderLayer;
use crate::models::net::Net;
use crate::models::projectors::file::ProjectorFile;
use crate::models::projectors::vision::{Places, Vision};

/// Returns a row for each patch.
pub fn encode(net: &mut Net, file: &ProjectorFile, vision: &mut Vision) -> Result<Value> {
    let x = vision.embed(net)?;
    let x = vision.add_places(net, file, x, Places::Resampled)?;
    let x = net.layers(x, |net, x| net.encoder_layer(x, EncoderLayer::VIT))?;
    net.layer_norm(x, "v.post_ln")
}
