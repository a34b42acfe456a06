//! Granite 3 and 4: Llama's layers with four multipliers. Some have experts, and most of Granite 4
//! has Mamba 2 in place of attention in all but a few layers.

use kiln_base::Result;
use kiln_formats::gguf::MetadataValue;
use serde_json::{Value, json};

use super::common::*;
use super::llama::{LLAMA, LLAMA_ATTENTION};
use super::table::Setting::{Computed, Count, Number};
use super::table::Storage::Alternate;
use super::table::{Component, DimSpec, Family, TensorSpec};
use crate::convert::config::Config;

const SHARED: DimSpec = &["shared_intermediate_size"];
const INNER: DimSpec = &["mamba_inner_size"];
const HEADS: DimSpec = &["mamba_n_heads"];
const CONV_DIM: DimSpec = &["mamba_conv_size"];
const KERNEL: DimSpec = &["mamba_d_conv"];

#[rustfmt::skip]
pub static GRANITE: Family = Family {
    classes: &["GraniteForCausalLM"],
    architecture: "granite",
    components: &[&MULTIPLIERS, &DECODER, &NORMS, &LLAMA_ATTENTION, &FEED_FORWARD, &SILU, &OUTPUT],
    ..LLAMA
};

#[rustfmt::skip]
pub static GRANITE_MOE: Family = Family {
    classes: &["GraniteMoeForCausalLM", "GraniteMoeSharedForCausalLM"],
    architecture: "granitemoe",
    components: &[
        &MULTIPLIERS, &DECODER, &NORMS, &LLAMA_ATTENTION, &MOE, &EXPERTS, &SILU, &OUTPUT,
    ],
    ..LLAMA
};

/// Granite 4 has one class, whether a model has experts and Mamba 2 or not.
#[rustfmt::skip]
pub static HYBRID_MOE: Family = Family {
    classes: &["GraniteMoeHybridForCausalLM"],
    only_if: |config| Ok(config.get("num_local_experts")? != Some(0)),
    architecture: "granitehybrid",
    components: &[
        &MULTIPLIERS, &DECODER, &GRANITE4, &NORMS, &SOME_ATTENTION, &MAMBA, &MOE, &EXPERTS, &SILU,
        &OUTPUT,
    ],
    ..LLAMA
};

#[rustfmt::skip]
pub static HYBRID: Family = Family {
    only_if: |config| Ok(mamba_layers(config)?.contains(&true)),
    components: &[
        &MULTIPLIERS, &DECODER, &GRANITE4, &NORMS, &SOME_ATTENTION, &MAMBA, &MLP, &SILU, &OUTPUT,
    ],
    ..HYBRID_MOE
};

#[rustfmt::skip]
pub static GRANITE4_DENSE: Family = Family {
    classes: HYBRID_MOE.classes,
    components: &[
        &MULTIPLIERS, &DECODER, &GRANITE4, &NORMS, &LLAMA_ATTENTION, &MLP, &SILU, &OUTPUT,
    ],
    ..GRANITE
};

#[rustfmt::skip]
static MULTIPLIERS: Component = Component {
    defaults: || json!({
        "attention_multiplier": 1, "embedding_multiplier": 1, "residual_multiplier": 1,
        "logits_scaling": 1,
    }),
    keys: &[
        ("attention.scale", Number("attention_multiplier")),
        ("embedding_scale", Number("embedding_multiplier")),
        ("residual_scale",  Number("residual_multiplier")),
        ("logit_scale",     Number("logits_scaling")),
    ],
    ..Component::EMPTY
};

#[rustfmt::skip]
static GRANITE4: Component = Component {
    defaults: || json!({"shared_intermediate_size": 1024}),
    keys: &[
        ("attention.head_count_kv", Computed(|c| kv_heads_by_layer(c, mamba_layers(c)?))),
        // Despite its name, this key says whether the model uses RoPE at all.
        ("rope.scaling.finetuned",  Computed(has_rope)),
    ],
    ..Component::EMPTY
};

static SOME_ATTENTION: Component = Component {
    only_if: Some("has_attention"),
    ..LLAMA_ATTENTION
};

#[rustfmt::skip]
static MLP: Component = Component {
    keys: &[("feed_forward_length", Count("shared_intermediate_size"))],
    layer_tensors: &[shared_in(0, "ffn_gate"), shared_in(1, "ffn_up"), shared_out("ffn_down")],
    ..Component::EMPTY
};

/// Gives the routed experts the names in [`EXPERTS`], and adds the shared one.
#[rustfmt::skip]
static MOE: Component = Component {
    only_if: Some("has_shared_expert"),
    defaults: || json!({"num_experts_per_tok": 2}),
    derived: &[("has_shared_expert", |c| Ok(shared_size(c)?.is_some().into()))],
    keys: &[("expert_shared_feed_forward_length", Computed(shared_size))],
    renames: &[
        ("block_sparse_moe.", "mlp."),
        (".mlp.input_linear.weight", ".mlp.experts.gate_up_proj"),
        (".mlp.output_linear.weight", ".mlp.experts.down_proj"),
        (".router.layer.", ".router."),
        (".router.", ".gate."),
    ],
    layer_tensors: &[
        shared_in(0, "ffn_gate_shexp"), shared_in(1, "ffn_up_shexp"), shared_out("ffn_down_shexp"),
    ],
    ..Component::EMPTY
};

#[rustfmt::skip]
static MAMBA: Component = Component {
    only_if: Some("has_mamba"),
    defaults: || json!({
        "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4,
        "mamba_expand": 2,
    }),
    derived: &[
        ("mamba_inner_size", |c| Ok((c.count("mamba_expand")? * c.count("hidden_size")?).into())),
        ("mamba_group_size", group_size),
        ("mamba_conv_size",  conv_size),
        ("mamba_in_size",    in_size),
    ],
    allowed: |_| Ok(json!({"time_step_limit": [[0.0, {"__float__": "Infinity"}]]})),
    per_layer: |config, layer| {
        let has_mamba = mamba_layers(config)?[layer];
        Ok(json!({"has_mamba": has_mamba, "has_attention": !has_mamba}))
    },
    keys: &[
        ("ssm.conv_kernel",    Count("mamba_d_conv")),
        ("ssm.state_size",     Count("mamba_d_state")),
        ("ssm.group_count",    Count("mamba_n_groups")),
        ("ssm.inner_size",     Count("mamba_inner_size")),
        ("ssm.time_step_rank", Count("mamba_n_heads")),
    ],
    layer_tensors: &[
        TensorSpec::new("mamba.in_proj",  "ssm_in",     &[&["mamba_in_size"], N_EMBD]),
        TensorSpec::new("mamba.out_proj", "ssm_out",    &[N_EMBD, INNER]),
        TensorSpec::new("mamba.conv1d",   "ssm_conv1d", &[CONV_DIM, KERNEL])
            .reshaped_from(&[CONV_DIM, &[], KERNEL]),
        TensorSpec::new("mamba.norm",     "ssm_norm", &[&["mamba_n_groups"], &["mamba_group_size"]])
            .reshaped_from(&[INNER]),
        TensorSpec::parameter("mamba.dt_bias", "ssm_dt.bias", &[HEADS]),
        TensorSpec::parameter("mamba.D",       "ssm_d",       &[HEADS, &[]])
            .reshaped_from(&[HEADS]),
        TensorSpec::parameter("mamba.A_log",   "ssm_a",       &[HEADS, &[]])
            .reshaped_from(&[HEADS])
            .mapped(|log| -log.exp()),
    ],
    ..Component::EMPTY
};

/// The gate or the up projection of the shared MLP, which the checkpoint has in one matrix.
const fn shared_in(index: usize, to: &'static str) -> TensorSpec {
    let run = &["shared_intermediate_size", "hidden_size"];
    TensorSpec::new("shared_mlp.input_linear", to, &[SHARED, N_EMBD])
        .reshaped_from(&[&["2", "shared_intermediate_size"], N_EMBD])
        .stored(Alternate { index, run })
}

const fn shared_out(to: &'static str) -> TensorSpec {
    TensorSpec::new("shared_mlp.output_linear", to, &[N_EMBD, SHARED])
}

fn shared_size(config: &Config) -> Result<Option<MetadataValue>> {
    let size = config.get::<u32>("shared_intermediate_size")?;
    Ok(size.filter(|&size| size > 0).map(MetadataValue::from))
}

fn has_rope(config: &Config) -> Result<Option<MetadataValue>> {
    let kind = config.get::<String>("position_embedding_type")?;
    Ok(Some(kind.is_some_and(|kind| kind == "rope").into()))
}

fn mamba_layers(config: &Config) -> Result<Vec<bool>> {
    layers_of_kind(config, "linear_attention", usize::MAX)
}

fn group_size(config: &Config) -> Result<Value> {
    const KEY: &str = "mamba_n_groups";
    let (inner, groups) = (config.count("mamba_inner_size")?, config.count(KEY)?);
    let size = inner.is_multiple_of(groups).then_some(inner / groups);
    size.map(Value::from).ok_or(config.invalid(KEY))
}

/// The convolution runs over x, B and C.
fn conv_size(config: &Config) -> Result<Value> {
    let state = config.count("mamba_n_groups")? * config.count("mamba_d_state")?;
    Ok((config.count("mamba_inner_size")? + 2 * state).into())
}

/// The input projection gives the gate, the convolution's input, and each head's time step.
fn in_size(config: &Config) -> Result<Value> {
    let parts = ["mamba_inner_size", "mamba_conv_size", "mamba_n_heads"].map(|it| config.count(it));
    Ok(parts.into_iter().sum::<Result<usize>>()?.into())
}
