//! gpt-oss, whose experts are stacked and transposed, with their gate and up rows interleaved.

use kiln_base::Result;
use kiln_formats::gguf::MetadataValue;
use serde_json::{Value, json};

use super::common::*;
use super::table::Setting::{Computed, Count};
use super::table::Storage::Alternate;
use super::table::{Component, DimSpec, Family, Positions, TensorSpec, always};
use crate::convert::config::Config;
use crate::convert::rope;

const HEADS: DimSpec = &["num_attention_heads"];

#[rustfmt::skip]
pub static GPT_OSS: Family = Family {
    classes: &["GptOssForCausalLM"],
    only_if: always,
    architecture: "gpt-oss",
    positions: Positions::Rotary(&["yarn"]),
    layers: "layers",
    towers: &[],
    components: &[&SETTINGS, &DECODER, &ATTENTION, &LAYERS, &OUTPUT],
};

#[rustfmt::skip]
static SETTINGS: Component = Component {
    defaults: || json!({
        "head_dim": 64, "sliding_window": 128, "rms_norm_eps": 1e-5, "rope_theta": 1.5e5,
        "num_experts_per_tok": 4,
    }),
    derived: &[("rope_parameters", usual_rope)],
    allowed: |config| Ok(json!({
        "swiglu_limit": [7], "swiglu_alpha": [1.702], "layer_types": [window_pattern(config, 2)?],
    })),
    keys: &[
        ("attention.sliding_window",   Count("sliding_window")),
        ("rope.scaling.yarn_truncate", Computed(truncates_yarn)),
    ],
    ..Component::EMPTY
};

#[rustfmt::skip]
static LAYERS: Component = Component {
    derived: EXPERTS.derived,
    keys: EXPERTS.keys,
    renames: &[
        ("mlp.experts.", ""),
        // Some fine-tunes were saved with the ending `_blocks` once too often.
        ("_blocks_", "_"),
    ],
    tensors: &[TensorSpec::new("norm", "output_norm", &[N_EMBD])],
    layer_tensors: &[
        TensorSpec::new("input_layernorm",          "attn_norm",           &[N_EMBD]),
        TensorSpec::new("post_attention_layernorm", "post_attention_norm", &[N_EMBD]),
        TensorSpec::new("mlp.router",               "ffn_gate_inp",        &[N_EXPERT, N_EMBD]),
        TensorSpec::parameter("self_attn.sinks", "attn_sinks.weight",    &[HEADS]),
        TensorSpec::parameter("down_proj",       "ffn_down_exps.weight", FROM_EXPERTS).transposed(),
        TensorSpec::parameter("down_proj_bias",  "ffn_down_exps.bias",   &[N_EXPERT, N_EMBD]),
        matrices(0, "ffn_gate_exps.weight"),
        matrices(1, "ffn_up_exps.weight"),
        biases(0, "ffn_gate_exps.bias"),
        biases(1, "ffn_up_exps.bias"),
    ],
    ..Component::EMPTY
};

const fn matrices(index: usize, to: &'static str) -> TensorSpec {
    TensorSpec::parameter("gate_up_proj", to, INTO_EXPERTS)
        .reshaped_from(&[N_EXPERT, GATE_AND_UP, N_EMBD])
        .transposed()
        .stored(Alternate { index, run: N_EMBD })
}

const fn biases(index: usize, to: &'static str) -> TensorSpec {
    TensorSpec::parameter("gate_up_proj_bias", to, &[N_EXPERT, N_FF_EXP])
        .reshaped_from(&[N_EXPERT, GATE_AND_UP])
        .stored(Alternate { index, run: &[] })
}

fn usual_rope(config: &Config) -> Result<Value> {
    Ok(match config.has("rope_scaling") {
        true => Value::Null,
        false => json!({
            "rope_type": "yarn", "factor": 32, "truncate": false,
            "original_max_position_embeddings": 4096,
        }),
    })
}

/// Without the setting transformers rounds YaRN's ramp, and without the key a gpt-oss GGUF does
/// not.
fn truncates_yarn(config: &Config) -> Result<Option<MetadataValue>> {
    let yarn = rope::settings(config)?.filter(|rope| rope.has("factor"));
    let truncates = yarn.map(|yarn| yarn.get("truncate")).transpose()?;
    Ok(truncates.map(|flag| flag.unwrap_or(true).into()))
}
