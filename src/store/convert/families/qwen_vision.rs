//! The vision tower of Qwen3-VL and Qwen 3.5.

use kiln_base::Result;
use kiln_formats::gguf::{Metadata, MetadataValue};
use serde_json::{Value, json};

use super::common::{N_EMBD, N_FF, flags};
use super::table::Setting::{Computed, Count, Text};
use super::table::Storage::Alternate;
use super::table::{Component, DimSpec, Network, TensorSpec, Tower};
use super::towers::*;
use crate::convert::config::Config;

const MERGED: DimSpec = &["hidden_size", "spatial_merge_size", "spatial_merge_size"];
const POSITIONS: DimSpec = &["num_position_embeddings"];
const QKV: DimSpec = &["3", "hidden_size"];

#[rustfmt::skip]
pub static VISION: Tower = Tower {
    section: "vision_config",
    owns: &["visual."],
    network: Network {
        layers: ["blocks", "v.blk"],
        components: &[&SETTINGS, &ENCODER, &VISION_KEYS],
        ..VISION_NETWORK
    },
    preprocessing: Some(preprocessing),
    copied_tokens: &[],
};

/// The mergers that tap some of the tower's layers. In the GGUF each has the number of its layer.
#[rustfmt::skip]
pub static DEEPSTACK: Tower = Tower {
    section: "vision_config",
    owns: &["deepstack_merger_list."],
    network: Network {
        layers: ["deepstack_merger_list", "v.deepstack"],
        layer_numbers: deepstack_layers,
        components: &[
            &SETTINGS,
            &Component {
                keys: &[("vision.is_deepstack_layers", Computed(deepstack_flags))],
                layer_tensors: &[
                    TensorSpec::new("norm",       "norm", &[MERGED]),
                    TensorSpec::new("linear_fc1", "fc1",  &[MERGED, MERGED]),
                    TensorSpec::new("linear_fc2", "fc2",  &[TEXT_EMBD, MERGED]),
                ],
                ..Component::EMPTY
            },
        ],
        ..VISION_NETWORK
    },
    preprocessing: None,
    copied_tokens: &[],
};

#[rustfmt::skip]
static SETTINGS: Component = Component {
    defaults: || json!({
        "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16,
        "patch_size": 16, "spatial_merge_size": 2, "num_position_embeddings": 2304,
        "layer_norm_eps": 1e-6,
    }),
    derived: &[
        ("num_hidden_layers",   |c| Ok(c.count("depth")?.into())),
        ("num_attention_heads", |c| Ok(c.count("num_heads")?.into())),
        ("image_size",          image_size),
    ],
    allowed: |_| Ok(json!({"hidden_act": ["gelu_pytorch_tanh"], "temporal_patch_size": [2]})),
    renames: &[("model.", ""), ("visual.", "")],
    ..Component::EMPTY
};

#[rustfmt::skip]
static ENCODER: Component = Component {
    keys: &[
        ("projector_type",            Text("qwen3vl_merger")),
        ("vision.spatial_merge_size", Count("spatial_merge_size")),
    ],
    ignored: &["deepstack_merger_list.", "rotary_pos_emb."],
    tensors: &[
        frame(0, "v.patch_embd.weight"),
        frame(1, "v.patch_embd.weight.1"),
        TensorSpec::parameter("patch_embed.proj.bias", "v.patch_embd.bias", &[N_EMBD]),
        TensorSpec::new("pos_embed",         "v.position_embd", &[POSITIONS, N_EMBD]).in_f32(),
        TensorSpec::new("merger.norm",       "v.post_ln",       &[N_EMBD]),
        TensorSpec::new("merger.linear_fc1", "mm.0",            &[MERGED, MERGED]),
        TensorSpec::new("merger.linear_fc2", "mm.2",            &[TEXT_EMBD, MERGED]),
    ],
    layer_tensors: &[
        TensorSpec::new("norm1",          "ln1",      &[N_EMBD]),
        TensorSpec::new("attn.qkv",       "attn_qkv", &[QKV, N_EMBD]),
        TensorSpec::new("attn.proj",      "attn_out", &[N_EMBD, N_EMBD]),
        TensorSpec::new("norm2",          "ln2",      &[N_EMBD]),
        TensorSpec::new("mlp.linear_fc1", "ffn_up",   &[N_FF, N_EMBD]),
        TensorSpec::new("mlp.linear_fc2", "ffn_down", &[N_EMBD, N_FF]),
    ],
    ..Component::EMPTY
};

/// The checkpoint has a convolution over two frames of a video, and this is the kernel for one.
const fn frame(index: usize, to: &'static str) -> TensorSpec {
    let run = &["patch_size", "patch_size"];
    TensorSpec::parameter("patch_embed.proj.weight", to, PATCH_KERNEL)
        .reshaped_from(&[N_EMBD, RGB, &["2"], PATCH, PATCH])
        .stored(Alternate { index, run })
}

/// The size of the picture whose patches have the learned positions without interpolation.
fn image_size(config: &Config) -> Result<Value> {
    Ok((config.count("num_position_embeddings")?.isqrt() * config.count("patch_size")?).into())
}

pub fn deepstack_layers(config: &Config) -> Result<Vec<usize>> {
    const KEY: &str = "deepstack_visual_indexes";
    let layers: Vec<usize> = config.get(KEY)?.unwrap_or_default();
    match layers.last() {
        Some(&last) if last >= config.count("depth")? || !layers.is_sorted_by(|a, b| a < b) => {
            Err(config.invalid(KEY))
        }
        _ => Ok(layers),
    }
}

fn deepstack_flags(config: &Config) -> Result<Option<MetadataValue>> {
    let tapped = deepstack_layers(config)?;
    Ok(Some(flags(
        (0..config.layers()?).map(|it| tapped.contains(&it)),
    )))
}

/// llama.cpp reads the limits on a picture's area, though its converter does not write them.
fn preprocessing(processor: &Config, metadata: &mut Metadata) -> Result<()> {
    for (key, edge) in [
        ("min_pixels", "shortest_edge"),
        ("max_pixels", "longest_edge"),
    ] {
        // As in transformers, the older setting wins.
        let pixels = match processor.get(key)? {
            Some(0) => return Err(processor.invalid(key)),
            Some(pixels) => pixels,
            None => size_limit(processor, edge)?,
        };
        metadata.set(format!("clip.vision.image_{key}"), pixels);
    }
    normalisation(processor, [0.5, 0.5], metadata)
}
