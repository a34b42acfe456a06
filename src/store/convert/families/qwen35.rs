//! Qwen 3.5, dense and MoE: Gated DeltaNet in most layers, and gated attention in the rest.

use kiln_base::Result;
use kiln_formats::gguf::MetadataValue;
use serde_json::{Value, json};

use super::common::*;
use super::qwen::{QWEN, SHARED_EXPERT, rope_sections};
use super::qwen_vision;
use super::table::Setting::{Computed, Count};
use super::table::{Component, DimSpec, Family, Positions, Storage, TensorSpec, always};
use crate::convert::config::Config;
use crate::convert::{draft_head, rope};

const GATED_Q_DIM: DimSpec = &["2", "num_attention_heads", "head_dim"];
const V_HEADS: DimSpec = &["linear_num_value_heads"];
const V_HEAD_DIM: DimSpec = &["linear_value_head_dim"];
const V_DIM: DimSpec = &["linear_num_value_heads", "linear_value_head_dim"];
const QKV_DIM: DimSpec = &["linear_qkv_dim"];
const KERNEL: DimSpec = &["linear_conv_kernel_dim"];

#[rustfmt::skip]
pub static QWEN35: Family = Family {
    classes: &["Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM"],
    only_if: always,
    architecture: "qwen35",
    positions: Positions::Rotary(&["linear", "yarn"]),
    layers: "layers",
    towers: &[&qwen_vision::VISION, &qwen_vision::DEEPSTACK],
    components: &[
        &GAINS, &HYBRID, &QWEN, &DECODER, &DELTA_NET, &FEED_FORWARD, &SILU, &OUTPUT, &MTP,
    ],
};

#[rustfmt::skip]
pub static QWEN35_MOE: Family = Family {
    classes: &["Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"],
    architecture: "qwen35moe",
    components: &[
        &EXPERT_WIDTH, &GAINS, &HYBRID, &QWEN, &DECODER, &DELTA_NET, &EXPERTS, &SHARED_EXPERT,
        &SILU, &OUTPUT, &MTP,
    ],
    ..QWEN35
};

#[rustfmt::skip]
pub static EXPERT_WIDTH: Component = Component {
    derived: &[("intermediate_size", |c| Ok(c.count("moe_intermediate_size")?.into()))],
    ..Component::EMPTY
};

#[rustfmt::skip]
static GAINS: Component = Component {
    tensors: &[gain("norm", "output_norm", &[N_EMBD])],
    layer_tensors: &[
        gain("input_layernorm",          "attn_norm",           &[N_EMBD]),
        gain("post_attention_layernorm", "post_attention_norm", &[N_EMBD]),
    ],
    ..Component::EMPTY
};

#[rustfmt::skip]
pub static HYBRID: Component = Component {
    defaults: || json!({"head_dim": 256, "full_attention_interval": 4}),
    derived: &[("rotary_dim", rotary_dim)],
    allowed: |_| Ok(json!({"attn_output_gate": [true]})),
    per_layer: |config, layer| {
        let is_linear = linear_layers(config)?[layer];
        Ok(json!({"is_linear": is_linear, "is_full": !is_linear}))
    },
    keys: &[
        ("full_attention_interval",    Count("full_attention_interval")),
        ("attention.recurrent_layers", Computed(|c| Ok(Some(flags(linear_layers(c)?))))),
        ("rope.dimension_sections",    Computed(|c| rope_sections(c, [11, 11, 10]))),
    ],
    renames: &[("language_model.", "")],
    layer_tensors: &[
        gain("self_attn.q_norm", "attn_q_norm", &[HEAD_DIM]).only_if("is_full"),
        gain("self_attn.k_norm", "attn_k_norm", &[HEAD_DIM]).only_if("is_full"),
        full("self_attn.q_proj", "attn_q",      &[GATED_Q_DIM, N_EMBD]),
        full("self_attn.k_proj", "attn_k",      &[KV_DIM, N_EMBD]),
        full("self_attn.v_proj", "attn_v",      &[KV_DIM, N_EMBD]),
        full("self_attn.o_proj", "attn_output", &[N_EMBD, Q_DIM]),
    ],
    ..Component::EMPTY
};

/// The draft head has layers with full attention. Its own tensors go with the first of them.
#[rustfmt::skip]
static MTP: Component = Component {
    only_if: Some("starts_draft_head"),
    has_draft_head: true,
    per_layer: |config, layer| Ok(json!({"starts_draft_head": layer == config.layers()?})),
    keys: &[
        ("block_count",          Computed(|c| Ok(Some((linear_layers(c)?.len() as u32).into())))),
        ("nextn_predict_layers", Computed(draft_layers)),
    ],
    renames: &[
        ("mtp.fc.", "mtp.layers.0.fc."),
        ("mtp.pre_fc_", "mtp.layers.0.pre_fc_"),
        ("mtp.norm.", "mtp.layers.0.norm."),
    ],
    layer_tensors: &[
        gain("pre_fc_norm_embedding", "nextn.enorm",            &[N_EMBD]),
        gain("pre_fc_norm_hidden",    "nextn.hnorm",            &[N_EMBD]),
        gain("norm",                  "nextn.shared_head_norm", &[N_EMBD]),
        TensorSpec::new("fc", "nextn.eh_proj", &[N_EMBD, &["2", "hidden_size"]]),
    ],
    ..Component::EMPTY
};

#[rustfmt::skip]
pub static DELTA_NET: Component = Component {
    derived: &[("linear_group_size", group_size), ("linear_qkv_dim", qkv_dim)],
    keys: &[
        ("ssm.conv_kernel",    Count("linear_conv_kernel_dim")),
        ("ssm.state_size",     Count("linear_key_head_dim")),
        ("ssm.group_count",    Count("linear_num_key_heads")),
        ("ssm.time_step_rank", Count("linear_num_value_heads")),
        ("ssm.inner_size",     Computed(|c| Ok(Some((value_dim(c)? as u32).into())))),
    ],
    renames: &[("linear_attn.", "delta.")],
    layer_tensors: &[
        linear("delta.in_proj_qkv.weight", "attn_qkv.weight", &[QKV_DIM, N_EMBD])
            .stored(value_heads(
                &["2", "linear_num_key_heads", "linear_key_head_dim", "hidden_size"],
                &["linear_value_head_dim", "hidden_size"],
            )),
        linear("delta.conv1d.weight", "ssm_conv1d.weight", &[QKV_DIM, KERNEL])
            .reshaped_from(&[QKV_DIM, &[], KERNEL])
            .stored(value_heads(
                &["2", "linear_num_key_heads", "linear_key_head_dim", "linear_conv_kernel_dim"],
                &["linear_value_head_dim", "linear_conv_kernel_dim"],
            )),
        linear("delta.in_proj_z.weight", "attn_gate.weight", &[V_DIM, N_EMBD])
            .stored(value_heads(&["0"], &["linear_value_head_dim", "hidden_size"])),
        linear("delta.in_proj_a.weight", "ssm_alpha.weight", &[V_HEADS, N_EMBD])
            .stored(value_heads(&["0"], N_EMBD)),
        linear("delta.in_proj_b.weight", "ssm_beta.weight", &[V_HEADS, N_EMBD])
            .stored(value_heads(&["0"], N_EMBD)),
        linear("delta.dt_bias", "ssm_dt.bias", &[V_HEADS])
            .stored(value_heads(&["0"], &[])),
        linear("delta.A_log", "ssm_a", &[V_HEADS])
            .stored(value_heads(&["0"], &[]))
            .mapped(|log| -log.exp()),
        linear("delta.norm.weight", "ssm_norm.weight", &[V_HEAD_DIM]),
        linear("delta.out_proj.weight", "ssm_out.weight", &[N_EMBD, V_DIM])
            .stored(value_heads(&["0"], V_HEAD_DIM)),
    ],
    ..Component::EMPTY
};

const fn full(from: &'static str, to: &'static str, shape: &'static [DimSpec]) -> TensorSpec {
    TensorSpec::new(from, to, shape).only_if("is_full")
}

const fn linear(from: &'static str, to: &'static str, shape: &'static [DimSpec]) -> TensorSpec {
    TensorSpec::parameter(from, to, shape).only_if("is_linear")
}

/// transformers keeps the value heads of one key head together, and in the GGUF the key heads take
/// turns. The queries and keys before them are `skip` weights, and a value head is `run`.
const fn value_heads(skip: DimSpec, run: DimSpec) -> Storage {
    Storage::Swapped {
        skip,
        outer: &["linear_num_key_heads"],
        inner: &["linear_group_size"],
        run,
    }
}

pub fn linear_layers(config: &Config) -> Result<Vec<bool>> {
    let period = config.count("full_attention_interval")?;
    let mut layers = layers_of_kind(config, "linear_attention", period)?;
    layers.resize(layers.len() + draft_head::layers_to_write(config)?, false);
    Ok(layers)
}

fn draft_layers(config: &Config) -> Result<Option<MetadataValue>> {
    let layers = draft_head::layers_to_write(config)? as u32;
    Ok((layers > 0).then(|| layers.into()))
}

fn rotary_dim(config: &Config) -> Result<Value> {
    const KEY: &str = "partial_rotary_factor";
    let own = rope::settings(config)?.map(|rope| rope.positive(KEY));
    let share = own.transpose()?.flatten().or(config.positive(KEY)?);
    Ok(((config.count("head_dim")? as f32 * share.unwrap_or(0.25)) as usize).into())
}

fn group_size(config: &Config) -> Result<Value> {
    const KEY: &str = "linear_num_value_heads";
    let (values, keys) = (config.count(KEY)?, config.count("linear_num_key_heads")?);
    let size = values.is_multiple_of(keys).then_some(values / keys);
    size.map(Value::from).ok_or(config.invalid(KEY))
}

fn value_dim(config: &Config) -> Result<usize> {
    Ok(config.count("linear_num_value_heads")? * config.count("linear_value_head_dim")?)
}

fn qkv_dim(config: &Config) -> Result<Value> {
    let keys = config.count("linear_num_key_heads")? * config.count("linear_key_head_dim")?;
    Ok((2 * keys + value_dim(config)?).into())
}
