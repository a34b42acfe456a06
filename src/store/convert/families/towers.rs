//! What the vision towers share.

use kiln_base::Result;
use kiln_formats::gguf::Metadata;

use super::common::N_EMBD;
use super::table::Setting::{Count, Flag, Number};
use super::table::{Component, DimSpec, Network, every_layer};
use crate::convert::config::Config;
use crate::convert::projector;

pub const TEXT_EMBD: DimSpec = &["text_hidden_size"];
pub const PATCH: DimSpec = &["patch_size"];
pub const RGB: DimSpec = &["3"];
pub const PATCH_KERNEL: &[DimSpec] = &[N_EMBD, RGB, PATCH, PATCH];

pub const VISION_NETWORK: Network = Network {
    architecture: projector::ARCHITECTURE,
    layers: ["encoder.layers", "v.blk"],
    layer_numbers: every_layer,
    components: &[],
};

#[rustfmt::skip]
pub static VISION_KEYS: Component = Component {
    keys: &[
        ("has_vision_encoder",                  Flag(true)),
        ("use_gelu",                            Flag(true)),
        ("vision.projection_dim",               Count("text_hidden_size")),
        ("vision.image_size",                   Count("image_size")),
        ("vision.patch_size",                   Count("patch_size")),
        ("vision.embedding_length",             Count("hidden_size")),
        ("vision.feed_forward_length",          Count("intermediate_size")),
        ("vision.block_count",                  Count("num_hidden_layers")),
        ("vision.attention.head_count",         Count("num_attention_heads")),
        ("vision.attention.layer_norm_epsilon", Number("layer_norm_eps")),
    ],
    ..Component::EMPTY
};

/// Sets the mean and the standard deviation of each channel. `defaults` has those of the
/// processor's class.
pub fn normalisation(
    processor: &Config,
    defaults: [f32; 2],
    metadata: &mut Metadata,
) -> Result<()> {
    let is_on = processor.get("do_normalize")? != Some(false);
    for (key, default, neutral) in [
        ("image_mean", defaults[0], 0.0),
        ("image_std", defaults[1], 1.0),
    ] {
        let channels: [f32; 3] = match processor.get::<f32>(key) {
            _ if !is_on => [neutral; 3],
            Ok(all) => [all.unwrap_or(default); 3],
            Err(_) => processor.get(key)?.ok_or(processor.invalid(key))?,
        };
        if !channels
            .iter()
            .all(|&it| it.is_finite() && (it > 0.0 || key == "image_mean"))
        {
            return Err(processor.invalid(key));
        }
        metadata.set(format!("clip.vision.{key}"), &channels[..]);
    }
    Ok(())
}

/// Reads one of the limits in the processor's `size`.
pub fn size_limit(processor: &Config, key: &str) -> Result<u32> {
    let size = processor
        .section("size")?
        .ok_or(processor.invalid("size"))?;
    let limit = size.get(key)?.filter(|&limit| limit > 0);
    limit.ok_or(size.invalid(key))
}
