//! Llama, Mistral, Mixtral and SmolVLM, all of which have the architecture `llama` in GGUF, and
//! SmolLM3, some of whose layers have no RoPE.

use kiln_base::Result;
use kiln_formats::gguf::MetadataValue;
use serde_json::json;

use super::common::*;
use super::siglip;
use super::table::Setting::Computed;
use super::table::Storage::SplitHeads;
use super::table::{Component, Family, Positions, TensorSpec, always};
use crate::convert::config::Config;

#[rustfmt::skip]
pub static LLAMA: Family = Family {
    classes: &["LlamaForCausalLM"],
    only_if: always,
    architecture: "llama",
    positions: Positions::Rotary(&["linear", "yarn", "llama3"]),
    layers: "layers",
    towers: &[],
    components: &[
        &Component { defaults: || json!({"max_position_embeddings": 2048}), ..Component::EMPTY },
        &DECODER, &NORMS, &LLAMA_ATTENTION, &FEED_FORWARD, &SILU, &OUTPUT,
    ],
};

#[rustfmt::skip]
pub static IDEFICS3: Family = Family {
    classes: &["Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration"],
    towers: &[&siglip::IDEFICS3],
    components: &[
        &Component {
            defaults: || json!({"max_position_embeddings": 2048, "num_attention_heads": 32}),
            // If the text model does not name its type, this is still the whole model's.
            allowed: |_| Ok(json!({"model_type": ["llama", "idefics3", "smolvlm"]})),
            renames: &[("text_model.", "")],
            ..Component::EMPTY
        },
        &DECODER, &NORMS, &LLAMA_ATTENTION, &FEED_FORWARD, &SILU, &OUTPUT,
    ],
    ..LLAMA
};

#[rustfmt::skip]
pub static MISTRAL: Family = Family {
    classes: &["MistralForCausalLM"],
    components: &[
        &Component { defaults: || json!({"sliding_window": 4096}), ..Component::EMPTY },
        &DECODER, &NORMS, &LLAMA_ATTENTION, &WINDOW, &FEED_FORWARD, &SILU, &OUTPUT,
    ],
    ..LLAMA
};

#[rustfmt::skip]
pub static MIXTRAL: Family = Family {
    classes: &["MixtralForCausalLM"],
    components: &[
        &Component {
            defaults: || json!({"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts_per_tok": 2}),
            renames: &[
                ("block_sparse_moe", "mlp"),
                (".w1.", ".gate_proj."),
                (".w2.", ".down_proj."),
                (".w3.", ".up_proj."),
            ],
            ..Component::EMPTY
        },
        &DECODER, &NORMS, &LLAMA_ATTENTION, &WINDOW, &EXPERTS, &SILU, &OUTPUT,
    ],
    ..LLAMA
};

#[rustfmt::skip]
pub static SMOLLM3: Family = Family {
    classes: &["SmolLM3ForCausalLM"],
    architecture: "smollm3",
    components: &[
        &Component {
            defaults: || json!({
                "num_key_value_heads": 4, "rope_theta": 2e6, "no_rope_layer_interval": 4,
                "tie_word_embeddings": true,
            }),
            allowed: |config| Ok(json!({
                "use_sliding_window": [false], "layer_types": [window_pattern(config, 1)?],
            })),
            keys: &[("attention.rope_pattern", Computed(rope_pattern))],
            ..Component::EMPTY
        },
        &DECODER, &NORMS, &LLAMA_ATTENTION, &FEED_FORWARD, &SILU, &OUTPUT,
    ],
    ..LLAMA
};

#[rustfmt::skip]
pub static LLAMA_ATTENTION: Component = Component {
    layer_tensors: &[
        TensorSpec::new("self_attn.q_proj", "attn_q",      &[Q_DIM, N_EMBD]).stored(SplitHeads),
        TensorSpec::new("self_attn.k_proj", "attn_k",      &[KV_DIM, N_EMBD]).stored(SplitHeads),
        TensorSpec::new("self_attn.v_proj", "attn_v",      &[KV_DIM, N_EMBD]),
        TensorSpec::new("self_attn.o_proj", "attn_output", &[N_EMBD, Q_DIM]),
    ],
    ..Component::EMPTY
};

/// Despite its name, `no_rope_layers` has a 1 for each layer that does have RoPE.
fn rope_pattern(config: &Config) -> Result<Option<MetadataValue>> {
    const KEY: &str = "no_rope_layers";
    let (layers, period) = (config.layers()?, config.count("no_rope_layer_interval")?);
    Ok(Some(match config.get::<Vec<u8>>(KEY)? {
        None => flags((1..=layers).map(|layer| layer % period != 0)),
        // A model that was pruned may keep the whole list.
        Some(own) if own.len() >= layers => flags(own[..layers].iter().map(|&it| it != 0)),
        Some(_) => return Err(config.invalid(KEY)),
    }))
}
