//! LFM2 and LFM2.5: short gated convolutions in most layers, and attention in the rest.

use kiln_base::Result;
use serde_json::{Value, json};

use super::common::*;
use super::table::Setting::{Computed, Count, Number};
use super::table::{Component, DimSpec, Family, Positions, TensorSpec, always};
use crate::convert::config::Config;

const KERNEL: DimSpec = &["conv_L_cache"];

#[rustfmt::skip]
pub static LFM2: Family = Family {
    classes: &["Lfm2ForCausalLM", "LFM2ForCausalLM"],
    only_if: always,
    architecture: "lfm2",
    positions: Positions::Rotary(&[]),
    layers: "layers",
    towers: &[],
    // The keys of `LAYERS` replace those of `DECODER`.
    components: &[
        &SETTINGS, &DECODER, &LAYERS, &CONVOLUTION, &FEED_FORWARD, &OUTPUT,
        &Component { only_if: Some("has_attention"), ..ATTENTION },
        &Component { only_if: Some("has_attention"), ..HEAD_NORMS },
    ],
};

#[rustfmt::skip]
static SETTINGS: Component = Component {
    defaults: || json!({
        "rope_theta": 1e6, "norm_eps": 1e-5, "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1, "block_multiple_of": 256,
    }),
    derived: &[
        ("tie_word_embeddings", |c| Ok(c.get("tie_embedding")?.unwrap_or(true).into())),
        ("intermediate_size",   |c| Ok(c.count("block_ff_dim")?.into())),
        ("adjusted_ff_size",    adjusted_ff_size),
        ("layer_types",         layer_types),
    ],
    renames: &[
        ("feed_forward.w1.", "mlp.gate_proj."),
        ("feed_forward.w2.", "mlp.down_proj."),
        ("feed_forward.w3.", "mlp.up_proj."),
        ("self_attn.out_proj.", "self_attn.o_proj."),
        ("_layernorm.", "_norm."),
    ],
    ..Component::EMPTY
};

#[rustfmt::skip]
static LAYERS: Component = Component {
    per_layer: |config, layer| {
        let has_conv = conv_layers(config)?[layer];
        Ok(json!({
            "has_conv": has_conv, "has_attention": !has_conv,
            "intermediate_size": config.count("adjusted_ff_size")?,
        }))
    },
    keys: &[
        ("feed_forward_length",              Count("adjusted_ff_size")),
        ("attention.head_count_kv",          Computed(|c| kv_heads_by_layer(c, conv_layers(c)?))),
        ("attention.layer_norm_rms_epsilon", Number("norm_eps")),
    ],
    // Despite both of its names, this is the last norm.
    tensors: &[TensorSpec::new("embedding_norm", "token_embd_norm", &[N_EMBD])],
    layer_tensors: &[
        TensorSpec::new("operator_norm", "attn_norm", &[N_EMBD]),
        TensorSpec::new("ffn_norm",      "ffn_norm",  &[N_EMBD]),
    ],
    ..Component::EMPTY
};

#[rustfmt::skip]
static CONVOLUTION: Component = Component {
    only_if: Some("has_conv"),
    keys: &[("shortconv.l_cache", Count("conv_L_cache"))],
    layer_tensors: &[
        TensorSpec::new("conv.in_proj",  "shortconv.in_proj",  &[&["3", "hidden_size"], N_EMBD]),
        TensorSpec::new("conv.out_proj", "shortconv.out_proj", &[N_EMBD, N_EMBD]),
        TensorSpec::new("conv.conv",     "shortconv.conv",     &[N_EMBD, KERNEL])
            .reshaped_from(&[N_EMBD, &[], KERNEL]),
    ],
    ..Component::EMPTY
};

fn conv_layers(config: &Config) -> Result<Vec<bool>> {
    layers_of_kind(config, "conv", 1)
}

/// The first checkpoints list the layers that have attention.
fn layer_types(config: &Config) -> Result<Value> {
    let Some(full) = config.get::<Vec<usize>>("full_attn_idxs")? else {
        return Ok(Value::Null);
    };
    let kinds = (0..config.layers()?).map(|layer| match full.contains(&layer) {
        true => "full_attention",
        false => "conv",
    });
    Ok(kinds.collect())
}

/// As in Llama's first code, the setting may be the width that an MLP without a gate would have.
fn adjusted_ff_size(config: &Config) -> Result<Value> {
    let size = config.count(match config.has("block_ff_dim") {
        true => "block_ff_dim",
        false => "intermediate_size",
    })?;
    if !config.flag("block_auto_adjust_ff_dim")? {
        return Ok(size.into());
    }
    let size = 2 * size / 3;
    let Some(factor) = config.get::<f64>("block_ffn_dim_multiplier")? else {
        return Ok(size.into());
    };
    let size = (size as f64 * factor) as u32 as u64;
    Ok((size.next_multiple_of(config.count("block_multiple_of")? as u64)).into())
}
