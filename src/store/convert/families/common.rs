//! The components that several families share.

use kiln_base::Result;
use kiln_formats::gguf::{MetadataValue, NumberType};
use serde_json::json;

use super::table::Setting::{Count, CountIfSet, Number};
use super::table::Storage::PerExpert;
use super::table::{Component, DimSpec, TensorSpec};
use crate::convert::config::Config;

pub const N_VOCAB: DimSpec = &["vocab_size"];
pub const N_EMBD: DimSpec = &["hidden_size"];
pub const N_FF: DimSpec = &["intermediate_size"];
pub const HEAD_DIM: DimSpec = &["head_dim"];
pub const Q_DIM: DimSpec = &["num_attention_heads", "head_dim"];
pub const KV_DIM: DimSpec = &["num_key_value_heads", "head_dim"];
pub const N_EXPERT: DimSpec = &["num_experts"];
pub const N_FF_EXP: DimSpec = &["moe_intermediate_size"];
pub const GATE_AND_UP: DimSpec = &["2", "moe_intermediate_size"];

/// The hyperparameters and the token embedding of a Llama-style decoder.
#[rustfmt::skip]
pub static DECODER: Component = Component {
    defaults: || json!({"rms_norm_eps": 1e-6, "rope_theta": 1e4}),
    derived: &[
        ("num_key_value_heads", |c| Ok(c.count("num_attention_heads")?.into())),
        ("head_dim", |c| Ok((c.count("hidden_size")? / c.count("num_attention_heads")?).into())),
    ],
    keys: &[
        ("vocab_size",                       Count("vocab_size")),
        ("block_count",                      Count("num_hidden_layers")),
        ("context_length",                   Count("max_position_embeddings")),
        ("embedding_length",                 Count("hidden_size")),
        ("feed_forward_length",              Count("intermediate_size")),
        ("attention.head_count",             Count("num_attention_heads")),
        ("attention.head_count_kv",          Count("num_key_value_heads")),
        ("attention.key_length",             Count("head_dim")),
        ("attention.value_length",           Count("head_dim")),
        ("attention.layer_norm_rms_epsilon", Number("rms_norm_eps")),
    ],
    renames: &[("model.", "")],
    ignored: &["rotary_emb.inv_freq"],
    tensors: &[TensorSpec::new("embed_tokens", "token_embd", &[N_VOCAB, N_EMBD])],
    ..Component::EMPTY
};

pub static OUTPUT: Component = Component {
    tensors: &[
        TensorSpec::new("lm_head", "output", &[N_VOCAB, N_EMBD]).optional_if("tie_word_embeddings")
    ],
    ..Component::EMPTY
};

#[rustfmt::skip]
pub static NORMS: Component = Component {
    tensors: &[TensorSpec::new("norm", "output_norm", &[N_EMBD])],
    layer_tensors: &[
        TensorSpec::new("input_layernorm",          "attn_norm", &[N_EMBD]),
        TensorSpec::new("post_attention_layernorm", "ffn_norm",  &[N_EMBD]),
    ],
    ..Component::EMPTY
};

#[rustfmt::skip]
pub static ATTENTION: Component = Component {
    layer_tensors: &[
        TensorSpec::new("self_attn.q_proj", "attn_q",      &[Q_DIM, N_EMBD]),
        TensorSpec::new("self_attn.k_proj", "attn_k",      &[KV_DIM, N_EMBD]),
        TensorSpec::new("self_attn.v_proj", "attn_v",      &[KV_DIM, N_EMBD]),
        TensorSpec::new("self_attn.o_proj", "attn_output", &[N_EMBD, Q_DIM]),
    ],
    ..Component::EMPTY
};

pub static HEAD_NORMS: Component = Component {
    layer_tensors: &[
        TensorSpec::new("self_attn.q_norm", "attn_q_norm", &[HEAD_DIM]),
        TensorSpec::new("self_attn.k_norm", "attn_k_norm", &[HEAD_DIM]),
    ],
    ..Component::EMPTY
};

pub static WINDOW: Component = Component {
    keys: &[("attention.sliding_window", CountIfSet("sliding_window"))],
    ..Component::EMPTY
};

pub static SILU: Component = Component {
    allowed: |_| Ok(json!({"hidden_act": ["silu", "swish"]})),
    ..Component::EMPTY
};

#[rustfmt::skip]
pub static FEED_FORWARD: Component = Component {
    layer_tensors: &[
        TensorSpec::new("mlp.gate_proj", "ffn_gate", &[N_FF, N_EMBD]),
        TensorSpec::new("mlp.up_proj",   "ffn_up",   &[N_FF, N_EMBD]),
        TensorSpec::new("mlp.down_proj", "ffn_down", &[N_EMBD, N_FF]),
    ],
    ..Component::EMPTY
};

#[rustfmt::skip]
pub static EXPERTS: Component = Component {
    derived: &[
        ("num_experts",           |c| Ok(c.count("num_local_experts")?.into())),
        ("moe_intermediate_size", |c| Ok(c.count("intermediate_size")?.into())),
    ],
    keys: &[
        ("expert_count",               Count("num_experts")),
        ("expert_used_count",          Count("num_experts_per_tok")),
        ("expert_feed_forward_length", Count("moe_intermediate_size")),
    ],
    layer_tensors: &[
        TensorSpec::new("mlp.gate", "ffn_gate_inp", &[N_EXPERT, N_EMBD]),
        TensorSpec::new("mlp.experts.*.gate_proj", "ffn_gate_exps", INTO_EXPERTS).stored(PerExpert),
        TensorSpec::new("mlp.experts.*.up_proj",   "ffn_up_exps",   INTO_EXPERTS).stored(PerExpert),
        TensorSpec::new("mlp.experts.*.down_proj", "ffn_down_exps", FROM_EXPERTS).stored(PerExpert),
    ],
    ..Component::EMPTY
};

pub const INTO_EXPERTS: &[DimSpec] = &[N_EXPERT, N_FF_EXP, N_EMBD];
pub const FROM_EXPERTS: &[DimSpec] = &[N_EXPERT, N_EMBD, N_FF_EXP];

/// A norm whose weight the checkpoint stores minus one.
pub const fn gain(from: &'static str, to: &'static str, shape: &'static [DimSpec]) -> TensorSpec {
    TensorSpec::new(from, to, shape).mapped(|weight| weight + 1.0)
}

/// Says for each layer whether `layer_types` gives it the kind `kind`, and not full attention.
/// Without that setting, every `period`th layer has full attention.
pub fn layers_of_kind(config: &Config, kind: &str, period: usize) -> Result<Vec<bool>> {
    const KEY: &str = "layer_types";
    let layers = config.layers()?;
    let Some(kinds) = config.get::<Vec<String>>(KEY)? else {
        return Ok((1..=layers).map(|layer| layer % period != 0).collect());
    };
    // Granite 4's checkpoints have older names for its two kinds, and every layer of Qwen 4 that is
    // not linear has an indexer, whichever name it has.
    let kinds = Vec::from_iter(kinds.iter().map(|it| match it.as_str() {
        "attention" | "indexed_attention" => "full_attention",
        "mamba" => "linear_attention",
        other => other,
    }));
    if kinds.len() != layers || kinds.iter().any(|&it| it != kind && it != "full_attention") {
        return Err(config.invalid(KEY));
    }
    Ok(kinds.iter().map(|&it| it == kind).collect())
}

/// The `layer_types` of a model in which every `period`th layer has full attention, and the others
/// a sliding window.
pub fn window_pattern(config: &Config, period: usize) -> Result<Vec<&'static str>> {
    let kinds = (1..=config.layers()?).map(|layer| match layer % period {
        0 => "full_attention",
        _ => "sliding_attention",
    });
    Ok(kinds.collect())
}

/// GGUF marks a recurrent layer by giving it no KV heads.
pub fn kv_heads_by_layer(config: &Config, recurrent: Vec<bool>) -> Result<Option<MetadataValue>> {
    let heads = config.count("num_key_value_heads")? as i32;
    let heads = Vec::from_iter(recurrent.iter().map(|&is| if is { 0 } else { heads }));
    Ok(Some(heads[..].into()))
}

pub fn flags(flags: impl IntoIterator<Item = bool>) -> MetadataValue {
    MetadataValue::Numbers(NumberType::Bool, flags.into_iter().map(u8::from).collect())
}
