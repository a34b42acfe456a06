//! Pixtral, with the patch merger that Mistral 3 puts after it.

use kiln_base::Result;
use kiln_formats::gguf::{Metadata, MetadataValue};
use serde_json::{Value, json};

use super::common::{N_EMBD, N_FF};
use super::table::Setting::{Computed, Count, Text};
use super::table::Storage::SplitHeads;
use super::table::{Component, DimSpec, Network, TensorSpec, Tower};
use super::towers::*;
use crate::convert::config::Config;

const MERGED: DimSpec = &["hidden_size", "merge_size", "merge_size"];

pub static PIXTRAL: Tower = Tower {
    section: "vision_config",
    owns: &["vision_tower.", "multi_modal_projector."],
    network: Network {
        layers: ["transformer.layers", "v.blk"],
        // The keys of `ENCODER` replace those of `VISION_KEYS`.
        components: &[&VISION_KEYS, &ENCODER],
        ..VISION_NETWORK
    },
    preprocessing: Some(preprocessing),
    copied_tokens: &[("[IMG_BREAK]", "v.token_embd.img_break")],
};

#[rustfmt::skip]
static ENCODER: Component = Component {
    defaults: || json!({
        "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24,
        "num_attention_heads": 16, "image_size": 1024, "patch_size": 16, "hidden_act": "gelu",
        "layer_norm_eps": 1e-5, "merge_size": 2,
    }),
    derived: &[
        ("head_dim",   |c| Ok((c.count("hidden_size")? / c.count("num_attention_heads")?).into())),
        ("rope_theta", rope_base),
    ],
    allowed: |config| Ok(json!({
        "hidden_act": ["gelu", "silu"], "rope_theta": [1e4], "projector_hidden_act": ["gelu"],
        "vision_feature_layer": [-1], "head_dim": [head_dim(config)?],
    })),
    keys: &[
        ("projector_type",            Text("pixtral")),
        ("use_gelu",                  Computed(|c| has_activation(c, "gelu"))),
        ("use_silu",                  Computed(|c| has_activation(c, "silu"))),
        ("vision.spatial_merge_size", Count("merge_size")),
    ],
    renames: &[
        ("model.", ""),
        ("vision_tower.", ""),
        ("multi_modal_projector.", ""),
        ("patch_merger.", ""),
    ],
    tensors: &[
        TensorSpec::new("patch_conv",    "v.patch_embd",    PATCH_KERNEL),
        TensorSpec::new("ln_pre",        "v.pre_ln",        &[N_EMBD]),
        TensorSpec::new("norm",          "mm.input_norm",   &[N_EMBD]),
        TensorSpec::new("merging_layer", "mm.patch_merger", &[N_EMBD, MERGED]),
        TensorSpec::new("linear_1",      "mm.1",            &[TEXT_EMBD, N_EMBD]),
        TensorSpec::new("linear_2",      "mm.2",            &[TEXT_EMBD, TEXT_EMBD]),
    ],
    layer_tensors: &[
        TensorSpec::new("attention_norm",         "ln1",      &[N_EMBD]),
        TensorSpec::new("attention.q_proj",       "attn_q",   &[N_EMBD, N_EMBD]).stored(SplitHeads),
        TensorSpec::new("attention.k_proj",       "attn_k",   &[N_EMBD, N_EMBD]).stored(SplitHeads),
        TensorSpec::new("attention.v_proj",       "attn_v",   &[N_EMBD, N_EMBD]),
        TensorSpec::new("attention.o_proj",       "attn_out", &[N_EMBD, N_EMBD]),
        TensorSpec::new("ffn_norm",               "ln2",      &[N_EMBD]),
        TensorSpec::new("feed_forward.gate_proj", "ffn_gate", &[N_FF, N_EMBD]),
        TensorSpec::new("feed_forward.up_proj",   "ffn_up",   &[N_FF, N_EMBD]),
        TensorSpec::new("feed_forward.down_proj", "ffn_down", &[N_EMBD, N_FF]),
    ],
    ..Component::EMPTY
};

/// RoPE takes a pair of each head for each of two axes.
fn head_dim(config: &Config) -> Result<usize> {
    const KEY: &str = "num_attention_heads";
    let (width, heads) = (config.count("hidden_size")?, config.count(KEY)?);
    let size = width.is_multiple_of(4 * heads).then_some(width / heads);
    size.ok_or(config.invalid(KEY))
}

fn rope_base(config: &Config) -> Result<Value> {
    let parameters: Value = config.get("rope_parameters")?.unwrap_or_default();
    Ok(parameters["rope_theta"].clone())
}

fn has_activation(config: &Config, name: &str) -> Result<Option<MetadataValue>> {
    let own = config.get::<String>("hidden_act")?;
    Ok(Some(own.is_some_and(|own| own == name).into()))
}

fn preprocessing(processor: &Config, metadata: &mut Metadata) -> Result<()> {
    let edge = size_limit(processor, "longest_edge")?;
    metadata.set("clip.vision.preproc_image_size", edge);
    // The processor's defaults are CLIP's, which differ from channel to channel.
    let mut processor = processor.clone();
    processor.set_if_absent("image_mean", json!([0.48145466, 0.4578275, 0.40821073]));
    processor.set_if_absent("image_std", json!([0.26862954, 0.26130258, 0.27577711]));
    normalisation(&processor, [0.0, 1.0], metadata)
}
