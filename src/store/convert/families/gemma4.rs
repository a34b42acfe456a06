//! Gemma 4's text model. Its windowed and its full layers have heads of different sizes; the small
//! models add per-layer embeddings and share KV caches; the MoE model has experts beside its MLP.

use kiln_base::Result;
use kiln_formats::gguf::MetadataValue;
use serde_json::{Value, json};

use super::common::*;
use super::gemma::local_rope_base;
use super::gemma4_towers;
use super::table::Setting::{Computed, Count, CountIfSet, Number, NumberIfSet};
use super::table::{Component, DimSpec, Family, Positions, TensorSpec, always};
use crate::convert::config::Config;

const BACKBONE: DimSpec = &["backbone_hidden_size"];
const TOKEN_AND_STATE: DimSpec = &["2", "backbone_hidden_size"];
const LAYER_INPUT: DimSpec = &["hidden_size_per_layer_input"];
const LAYER_INPUTS: DimSpec = &["num_hidden_layers", "hidden_size_per_layer_input"];

#[rustfmt::skip]
pub static GEMMA4: Family = Family {
    classes: &["Gemma4ForConditionalGeneration", "Gemma4ForCausalLM"],
    only_if: always,
    architecture: "gemma4",
    positions: Positions::Rotary(&["proportional"]),
    layers: "layers",
    towers: &[&gemma4_towers::VISION, &gemma4_towers::AUDIO],
    // The keys of `LAYERS` replace those of `DECODER`.
    components: &[
        &SETTINGS, &DECODER, &LAYERS, &WINDOW, &FEED_FORWARD, &PER_LAYER_INPUTS, &MOE, &OUTPUT,
    ],
};

#[rustfmt::skip]
pub static UNIFIED: Family = Family {
    classes: &["Gemma4UnifiedForConditionalGeneration", "Gemma4UnifiedForCausalLM"],
    towers: &[&gemma4_towers::UNIFIED_VISION, &gemma4_towers::UNIFIED_AUDIO],
    components: &[
        &Component {
            defaults: || json!({"sliding_window": 1024, "hidden_size_per_layer_input": 0}),
            ..Component::EMPTY
        },
        &SETTINGS, &DECODER, &LAYERS, &WINDOW, &FEED_FORWARD, &PER_LAYER_INPUTS, &OUTPUT,
    ],
    ..GEMMA4
};

/// Gemma 4's draft head is a checkpoint of its own. Its layers read the KV caches of the model that
/// it drafts for, which transformers calls the backbone.
#[rustfmt::skip]
pub static ASSISTANT: Family = Family {
    classes: &["Gemma4AssistantForCausalLM", "Gemma4UnifiedAssistantForCausalLM"],
    architecture: "gemma4-assistant",
    towers: &[],
    components: &[
        &DRAFT_HEAD, &SETTINGS, &DECODER, &LAYERS, &WINDOW, &FEED_FORWARD, &PER_LAYER_INPUTS,
    ],
    ..GEMMA4
};

#[rustfmt::skip]
static DRAFT_HEAD: Component = Component {
    defaults: || json!({"backbone_hidden_size": 1536, "hidden_size_per_layer_input": 0}),
    derived: &[("num_kv_shared_layers", |c| Ok(c.layers()?.into()))],
    allowed: |config| Ok(json!({
        "num_kv_shared_layers": [config.layers()?], "tie_word_embeddings": [true],
    })),
    keys: &[
        ("embedding_length_out", Count("backbone_hidden_size")),
        ("nextn_predict_layers", Count("num_hidden_layers")),
    ],
    // These only choose the tokens that are worth scoring, and a reader of the GGUF scores all.
    ignored: &["masked_embedding."],
    tensors: &[
        TensorSpec::new("pre_projection",  "nextn.pre_projection",  &[N_EMBD, TOKEN_AND_STATE]),
        TensorSpec::new("post_projection", "nextn.post_projection", &[BACKBONE, N_EMBD]),
    ],
    ..Component::EMPTY
};

#[rustfmt::skip]
static SETTINGS: Component = Component {
    defaults: || json!({
        "head_dim": 256, "sliding_window": 512, "tie_word_embeddings": true, "rope_theta": 1e6,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
        },
    }),
    derived: &[
        ("rope_local_base_freq", local_rope_base),
        ("global_head_dim",      |c| Ok(of_full_layers(c, "head_dim")?.unwrap_or(512).into())),
        ("global_kv_heads",      global_kv_heads),
        ("has_layer_inputs",     |c| Ok((amount(c, "hidden_size_per_layer_input")? > 0).into())),
    ],
    allowed: |_| Ok(json!({
        "hidden_activation": ["gelu_pytorch_tanh"], "use_bidirectional_attention": ["vision"],
    })),
    renames: &[("language_model.", "")],
    ..Component::EMPTY
};

#[rustfmt::skip]
static LAYERS: Component = Component {
    per_layer: layer_settings,
    keys: &[
        ("feed_forward_length",              Computed(|c| by_layer(c, "intermediate_size"))),
        ("attention.head_count_kv",          Computed(|c| by_layer(c, "num_key_value_heads"))),
        ("attention.key_length",             Count("global_head_dim")),
        ("attention.value_length",           Count("global_head_dim")),
        ("attention.key_length_swa",         Count("head_dim")),
        ("attention.value_length_swa",       Count("head_dim")),
        ("attention.sliding_window_pattern", Computed(|c| Ok(Some(flags(windowed_layers(c)?))))),
        ("attention.shared_kv_layers",       Computed(|c| amount_key(c, "num_kv_shared_layers"))),
        ("rope.dimension_count_swa",         Count("head_dim")),
        ("rope.freq_base_swa",               Number("rope_local_base_freq")),
        ("final_logit_softcapping",          NumberIfSet("final_logit_softcapping")),
    ],
    tensors: &[norm("norm", "output_norm")],
    layer_tensors: &[
        norm("input_layernorm",            "attn_norm"),
        norm("post_attention_layernorm",   "post_attention_norm"),
        norm("pre_feedforward_layernorm",  "ffn_norm"),
        norm("post_feedforward_layernorm", "post_ffw_norm"),
        TensorSpec::new("self_attn.q_proj", "attn_q",      &[Q_DIM, N_EMBD]),
        TensorSpec::new("self_attn.q_norm", "attn_q_norm", &[HEAD_DIM]),
        TensorSpec::new("self_attn.k_proj", "attn_k",      &[KV_DIM, N_EMBD]).optional_if("no_k"),
        TensorSpec::new("self_attn.k_norm", "attn_k_norm", &[HEAD_DIM]).optional_if("no_k"),
        TensorSpec::new("self_attn.v_proj", "attn_v",      &[KV_DIM, N_EMBD]).optional_if("no_v"),
        TensorSpec::new("self_attn.o_proj", "attn_output", &[N_EMBD, Q_DIM]),
        TensorSpec::parameter("layer_scalar", "layer_output_scale.weight", &[&[]]),
    ],
    ..Component::EMPTY
};

#[rustfmt::skip]
static PER_LAYER_INPUTS: Component = Component {
    keys: &[(
        "embedding_length_per_layer_input",
        Computed(|c| amount_key(c, "hidden_size_per_layer_input")),
    )],
    tensors: &[
        input("embed_tokens_per_layer",     "per_layer_token_embd", &[N_VOCAB, LAYER_INPUTS]),
        input("per_layer_model_projection", "per_layer_model_proj", &[LAYER_INPUTS, N_EMBD]),
        input("per_layer_projection_norm",  "per_layer_proj_norm",  &[LAYER_INPUT]),
    ],
    layer_tensors: &[
        input("per_layer_input_gate",      "inp_gate",  &[LAYER_INPUT, N_EMBD]),
        input("per_layer_projection",      "proj",      &[N_EMBD, LAYER_INPUT]),
        input("post_per_layer_input_norm", "post_norm", &[N_EMBD]),
    ],
    ..Component::EMPTY
};

#[rustfmt::skip]
static MOE: Component = Component {
    keys: &[
        ("expert_count",               CountIfSet("num_experts")),
        ("expert_used_count",          CountIfSet("top_k_experts")),
        ("expert_feed_forward_length", CountIfSet("moe_intermediate_size")),
    ],
    layer_tensors: &[
        moe("post_feedforward_layernorm_1.weight", "post_ffw_norm_1.weight", &[N_EMBD]),
        moe("pre_feedforward_layernorm_2.weight",  "pre_ffw_norm_2.weight",  &[N_EMBD]),
        moe("post_feedforward_layernorm_2.weight", "post_ffw_norm_2.weight", &[N_EMBD]),
        moe("router.proj.weight",      "ffn_gate_inp.weight",     &[N_EXPERT, N_EMBD]),
        moe("router.scale",            "ffn_gate_inp.scale",      &[N_EMBD]),
        moe("router.per_expert_scale", "ffn_down_exps.scale",     &[N_EXPERT]),
        moe("experts.gate_up_proj",    "ffn_gate_up_exps.weight", &[N_EXPERT, GATE_AND_UP, N_EMBD]),
        moe("experts.down_proj",       "ffn_down_exps.weight",    FROM_EXPERTS),
    ],
    ..Component::EMPTY
};

const fn norm(from: &'static str, to: &'static str) -> TensorSpec {
    TensorSpec::new(from, to, &[N_EMBD])
}

const fn input(from: &'static str, to: &'static str, shape: &'static [DimSpec]) -> TensorSpec {
    TensorSpec::new(from, to, shape).only_if("has_layer_inputs")
}

const fn moe(from: &'static str, to: &'static str, shape: &'static [DimSpec]) -> TensorSpec {
    TensorSpec::parameter(from, to, shape).only_if("enable_moe_block")
}

/// Reads a count that may be zero or absent.
fn amount(config: &Config, key: &str) -> Result<u32> {
    Ok(config.get(key)?.unwrap_or(0))
}

fn amount_key(config: &Config, key: &str) -> Result<Option<MetadataValue>> {
    Ok(Some(amount(config, key)?.into()))
}

fn windowed_layers(config: &Config) -> Result<Vec<bool>> {
    let mut layers = layers_of_kind(config, "sliding_attention", 6)?;
    // transformers gives the last layer full attention, whatever the settings say.
    layers.pop();
    layers.push(false);
    Ok(layers)
}

/// Reads a setting of the layers with full attention from `per_layer_config`, where newer versions
/// of transformers save it. The last layer is always one of them.
fn of_full_layers(config: &Config, key: &str) -> Result<Option<usize>> {
    let Some(layers) = config.get::<serde_json::Map<String, Value>>("per_layer_config")? else {
        return Ok(None);
    };
    let last = config.layers()? - 1;
    let own = layers.iter().find(|(number, _)| number.parse() == Ok(last));
    match own.and_then(|(_, settings)| settings[key].as_u64()) {
        Some(count) => Ok(Some(count as usize)),
        None => config.count(key).map(Some),
    }
}

fn global_kv_heads(config: &Config) -> Result<Value> {
    const OLDER: &str = "num_global_key_value_heads";
    Ok(Value::from(
        match of_full_layers(config, "num_key_value_heads")? {
            Some(heads) => heads,
            None if config.has(OLDER) && config.flag("attention_k_eq_v")? => config.count(OLDER)?,
            None => config.count("num_key_value_heads")?,
        },
    ))
}

fn layer_settings(config: &Config, layer: usize) -> Result<Value> {
    let is_windowed = windowed_layers(config)?[layer];
    let shares_kv = config.layers()? - layer <= amount(config, "num_kv_shared_layers")? as usize;
    let is_wide = shares_kv && config.flag("use_double_wide_mlp")?;
    let (head_dim, kv_heads) = match is_windowed {
        true => ("head_dim", "num_key_value_heads"),
        false => ("global_head_dim", "global_kv_heads"),
    };
    Ok(json!({
        "head_dim": config.count(head_dim)?,
        "num_key_value_heads": config.count(kv_heads)?,
        "intermediate_size": config.count("intermediate_size")? * if is_wide { 2 } else { 1 },
        "no_k": shares_kv,
        "no_v": shares_kv || !is_windowed && config.flag("attention_k_eq_v")?,
    }))
}

/// Gives one of [`layer_settings`] for each layer, or just once if all have the same.
fn by_layer(config: &Config, key: &str) -> Result<Option<MetadataValue>> {
    let count = |layer| Ok(layer_settings(config, layer)?[key].as_u64().unwrap_or(0) as i32);
    let counts: Vec<i32> = (0..config.layers()?).map(count).collect::<Result<_>>()?;
    Ok(Some(match counts.iter().all(|&it| it == counts[0]) {
        true => counts[0].cast_unsigned().into(),
        false => counts[..].into(),
    }))
}
