//! SigLIP, the vision tower of SmolVLM and of Gemma 3.

use kiln_base::Result;
use kiln_formats::gguf::MetadataValue;
use serde_json::json;

use super::common::{N_EMBD, N_FF, gain};
use super::table::Setting::{Computed, Count, Text};
use super::table::{Component, DimSpec, Network, TensorSpec, Tower};
use super::towers::*;
use crate::convert::config::Config;

/// The side of the squares that Gemma 3 pools, unless a key gives another.
const USUAL_POOLING: usize = 4;

const PATCHES: DimSpec = &["patches_per_side", "patches_per_side"];
const SHUFFLED: DimSpec = &["hidden_size", "scale_factor", "scale_factor"];

#[rustfmt::skip]
pub static IDEFICS3: Tower = Tower {
    section: "vision_config",
    owns: &["vision_model.", "connector."],
    network: Network {
        components: &[
            &Component {
                defaults: || json!({
                    "hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32,
                    "scale_factor": 2,
                }),
                keys: &[
                    ("projector_type",                Text("idefics3")),
                    ("vision.projector.scale_factor", Count("scale_factor")),
                ],
                renames: &[("connector.modality_projection.", "")],
                tensors: &[TensorSpec::new("proj", "mm.model.fc", &[TEXT_EMBD, SHUFFLED])],
                ..Component::EMPTY
            },
            &SIGLIP, &VISION_KEYS,
        ],
        ..VISION_NETWORK
    },
    preprocessing: Some(|processor, metadata| {
        metadata.set("clip.vision.preproc_image_size", size_limit(processor, "longest_edge")?);
        normalisation(processor, [0.5, 0.5], metadata)
    }),
    copied_tokens: &[],
};

#[rustfmt::skip]
pub static GEMMA3: Tower = Tower {
    section: "vision_config",
    owns: &["vision_tower.", "multi_modal_projector."],
    network: Network {
        components: &[
            &Component {
                defaults: || json!({"mm_tokens_per_image": 256}),
                keys: &[
                    ("projector_type",                Text("gemma3")),
                    ("vision.projector.scale_factor", Computed(pooling)),
                ],
                renames: &[("vision_tower.", ""), ("multi_modal_projector.mm_", "")],
                // SigLIP's own pooling is unused.
                ignored: &[".head."],
                tensors: &[
                    gain("soft_emb_norm", "mm.soft_emb_norm", &[N_EMBD]),
                    TensorSpec::parameter(
                        "input_projection_weight",
                        "mm.input_projection.weight",
                        &[N_EMBD, TEXT_EMBD],
                    ),
                ],
                ..Component::EMPTY
            },
            &SIGLIP, &VISION_KEYS,
        ],
        ..VISION_NETWORK
    },
    preprocessing: Some(|processor, metadata| normalisation(processor, [0.5, 0.5], metadata)),
    copied_tokens: &[],
};

#[rustfmt::skip]
static SIGLIP: Component = Component {
    defaults: || json!({
        "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12,
        "num_attention_heads": 12, "image_size": 224, "patch_size": 16, "layer_norm_eps": 1e-6,
    }),
    derived: &[
        ("patches_per_side", |c| Ok((c.count("image_size")? / c.count("patch_size")?).into())),
    ],
    allowed: |_| Ok(json!({"hidden_act": ["gelu_pytorch_tanh"]})),
    renames: &[("vision_model.", ""), ("model.", ""), ("embeddings.", "")],
    ignored: &["position_ids"],
    tensors: &[
        TensorSpec::new("patch_embedding",    "v.patch_embd",    PATCH_KERNEL).in_f32(),
        TensorSpec::new("position_embedding", "v.position_embd", &[PATCHES, N_EMBD]).in_f32(),
        TensorSpec::new("post_layernorm",     "v.post_ln",       &[N_EMBD]),
    ],
    layer_tensors: &[
        TensorSpec::new("layer_norm1",        "ln1",      &[N_EMBD]),
        TensorSpec::new("self_attn.q_proj",   "attn_q",   &[N_EMBD, N_EMBD]),
        TensorSpec::new("self_attn.k_proj",   "attn_k",   &[N_EMBD, N_EMBD]),
        TensorSpec::new("self_attn.v_proj",   "attn_v",   &[N_EMBD, N_EMBD]),
        TensorSpec::new("self_attn.out_proj", "attn_out", &[N_EMBD, N_EMBD]),
        TensorSpec::new("layer_norm2",        "ln2",      &[N_EMBD]),
        TensorSpec::new("mlp.fc1",            "ffn_up",   &[N_FF, N_EMBD]),
        TensorSpec::new("mlp.fc2",            "ffn_down", &[N_EMBD, N_FF]),
    ],
    ..Component::EMPTY
};

fn pooling(config: &Config) -> Result<Option<MetadataValue>> {
    const TOKENS: &str = "mm_tokens_per_image";
    match config.count("patches_per_side")? / config.count(TOKENS)?.isqrt() {
        0 => Err(config.invalid(TOKENS)),
        USUAL_POOLING => Ok(None),
        side => Ok(Some((side as u32).into())),
    }
}
