//! Gemma 1 to 3, which has a vision tower in all but its smallest sizes.

use kiln_base::Result;
use serde_json::{Value, json};

use super::common::*;
use super::siglip;
use super::table::Setting::{Number, NumberIfSet};
use super::table::{Component, Family, Positions, TensorSpec, always};
use crate::convert::config::Config;

#[rustfmt::skip]
pub static GEMMA: Family = Family {
    classes: &["GemmaForCausalLM"],
    only_if: always,
    architecture: "gemma",
    positions: Positions::Rotary(&["linear"]),
    layers: "layers",
    towers: &[],
    components: &[
        &Component {
            layer_tensors: &[norm("post_attention_layernorm", "ffn_norm")],
            ..Component::EMPTY
        },
        &ALL_GEMMAS, &CAUSAL, &DECODER, &ATTENTION, &FEED_FORWARD, &TIED,
    ],
};

#[rustfmt::skip]
pub static GEMMA2: Family = Family {
    classes: &["Gemma2ForCausalLM"],
    architecture: "gemma2",
    components: &[
        &Component {
            defaults: || json!({"attn_logit_softcapping": 50, "final_logit_softcapping": 30}),
            allowed: |config| implied(config, 2, 46),
            keys: &[
                ("attn_logit_softcapping",  Number("attn_logit_softcapping")),
                ("final_logit_softcapping", Number("final_logit_softcapping")),
            ],
            ..Component::EMPTY
        },
        &ALL_GEMMAS, &SINCE_GEMMA2, &CAUSAL, &DECODER, &ATTENTION, &WINDOW, &FEED_FORWARD, &TIED,
    ],
    ..GEMMA
};

#[rustfmt::skip]
pub static GEMMA3: Family = Family {
    classes: &["Gemma3ForCausalLM", "Gemma3ForConditionalGeneration", "Gemma3TextModel"],
    architecture: "gemma3",
    towers: &[&siglip::GEMMA3],
    components: &[
        &SINCE_GEMMA3, &ALL_GEMMAS, &SINCE_GEMMA2, &CAUSAL, &DECODER, &ATTENTION, &WINDOW,
        &FEED_FORWARD, &OUTPUT,
    ],
    ..GEMMA
};

#[rustfmt::skip]
pub static ALL_GEMMAS: Component = Component {
    defaults: || json!({"head_dim": 256, "tie_word_embeddings": true}),
    // The first Gemma's files say `gelu`, and the model was trained with the approximation.
    allowed: |_| Ok(json!({
        "hidden_act": ["gelu_pytorch_tanh", "gelu"], "hidden_activation": ["gelu_pytorch_tanh"],
    })),
    tensors: &[norm("norm", "output_norm")],
    layer_tensors: &[norm("input_layernorm", "attn_norm")],
    ..Component::EMPTY
};

#[rustfmt::skip]
pub static SINCE_GEMMA2: Component = Component {
    defaults: || json!({"sliding_window": 4096, "query_pre_attn_scalar": 256}),
    layer_tensors: &[
        norm("post_attention_layernorm",   "post_attention_norm"),
        norm("pre_feedforward_layernorm",  "ffn_norm"),
        norm("post_feedforward_layernorm", "post_ffw_norm"),
    ],
    ..Component::EMPTY
};

#[rustfmt::skip]
pub static SINCE_GEMMA3: Component = Component {
    // The multimodal checkpoints leave out every setting that has its default value.
    defaults: || json!({
        "vocab_size": 262_208, "num_attention_heads": 8, "num_key_value_heads": 4,
        "max_position_embeddings": 131_072, "rope_theta": 1e6,
    }),
    derived: &[("rope_local_base_freq", local_rope_base)],
    allowed: |config| implied(config, 6, 62),
    keys: &[
        ("rope.freq_base_swa",      Number("rope_local_base_freq")),
        ("final_logit_softcapping", NumberIfSet("final_logit_softcapping")),
    ],
    renames: &[("language_model.", "")],
    layer_tensors: &[
        gain("self_attn.q_norm", "attn_q_norm", &[HEAD_DIM]),
        gain("self_attn.k_norm", "attn_k_norm", &[HEAD_DIM]),
    ],
    ..Component::EMPTY
};

static CAUSAL: Component = Component {
    allowed: |_| Ok(json!({"use_bidirectional_attention": [false]})),
    ..Component::EMPTY
};

/// llama.cpp refuses an output matrix in these architectures.
static TIED: Component = Component {
    allowed: |_| Ok(json!({"tie_word_embeddings": [true]})),
    ignored: &["lm_head."],
    ..Component::EMPTY
};

const fn norm(from: &'static str, to: &'static str) -> TensorSpec {
    gain(from, to, &[N_EMBD])
}

/// Returns the settings that readers of the GGUF assume. Every `period`th layer has full attention,
/// and the 27B model, which they recognise by its layer count, scales its queries differently.
fn implied(config: &Config, period: usize, layers_of_27b: usize) -> Result<Value> {
    let scalar = match config.layers()? == layers_of_27b {
        true => config.count("hidden_size")? / config.count("num_attention_heads")?,
        false => config.count("head_dim")?,
    };
    Ok(json!({
        "layer_types": [window_pattern(config, period)?],
        "sliding_window_pattern": [period],
        "query_pre_attn_scalar": [scalar],
    }))
}

pub fn local_rope_base(config: &Config) -> Result<Value> {
    let parameters: Value = config.get("rope_parameters")?.unwrap_or_default();
    let base = parameters["sliding_attention"]["rope_theta"].as_f64();
    Ok(base.unwrap_or(1e4).into())
}
