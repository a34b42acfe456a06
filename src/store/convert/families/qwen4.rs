//! Qwen 4: Qwen 3.5 with a gated residual of several streams in place of its norms, and an indexer
//! for sparse attention. The MoE model may have embeddings of hashed n-grams in one layer.

use kiln_base::{Error, Result};
use kiln_formats::gguf::MetadataValue;
use serde_json::{Value, json};

use super::common::*;
use super::qwen::{QWEN, SHARED_EXPERT};
use super::qwen35::{DELTA_NET, EXPERT_WIDTH, HYBRID, QWEN35, linear_layers};
use super::table::Setting::{Computed, Count};
use super::table::Storage::{FirstRows, LastRows};
use super::table::{Component, DimSpec, Family, TensorSpec, always};
use crate::convert::config::Config;
use crate::convert::ngrams;

const N_STREAM: DimSpec = &["hc_count"];
const STREAMS_DIM: DimSpec = &["hc_count", "hidden_size"];
const RANK: DimSpec = &["hc_lowrank"];
const INDEX_DIM: DimSpec = &["indexer_head_dim"];
const INDEX_Q_DIM: DimSpec = &["indexer_n_heads", "indexer_head_dim"];
const INDEX_QK: &[DimSpec] = &[&["indexer_qk_heads", "indexer_head_dim"], N_EMBD];
const NGRAM_DIM: DimSpec = &["ple_embed_dim"];
const NGRAM_KERNEL: DimSpec = &["ple_conv_kernel_size"];

/// llama.cpp's `qwen4exp` always has experts, so the dense model has a name of its own.
#[rustfmt::skip]
pub static QWEN4: Family = Family {
    classes: &["Qwen4ForConditionalGeneration", "Qwen4ForCausalLM"],
    architecture: "qwen4",
    components: &[
        &Component { defaults: || json!({"indexer_n_heads": 16}), ..Component::EMPTY },
        &SETTINGS, &HYBRID, &QWEN, &DECODER, &STREAMS, &INDEXER, &DELTA_NET, &FEED_FORWARD, &SILU,
        &OUTPUT,
    ],
    ..QWEN35
};

#[rustfmt::skip]
pub static QWEN4_EXP: Family = Family {
    classes: &[
        "Qwen4MoeForConditionalGeneration", "Qwen4MoeForCausalLM",
        "Qwen4ExpForConditionalGeneration", "Qwen4ExpForCausalLM",
    ],
    only_if: has_sigmoid_gate,
    architecture: "qwen4exp",
    components: &[
        &Component { allowed: |_| Ok(json!({"norm_topk_prob": [true]})), ..Component::EMPTY },
        &EXPERT_WIDTH, &SETTINGS, &HYBRID, &QWEN, &DECODER, &STREAMS, &INDEXER, &NGRAMS, &DELTA_NET,
        &EXPERTS, &SHARED_EXPERT, &SILU, &OUTPUT,
    ],
    ..QWEN35
};

/// llama.cpp would run this as a `qwen4exp`, but with a sigmoid in place of its SiLU.
pub static QWEN4_MOE: Family = Family {
    only_if: always,
    architecture: "qwen4",
    ..QWEN4_EXP
};

#[rustfmt::skip]
static SETTINGS: Component = Component {
    defaults: || json!({"partial_rotary_factor": 1.0}),
    allowed: |_| Ok(json!({"output_gate_type": ["sigmoid", "silu"]})),
    keys: &[("ssm.silu_gate", Computed(|c| Ok((!has_sigmoid_gate(c)?).then(|| true.into()))))],
    ..Component::EMPTY
};

#[rustfmt::skip]
static STREAMS: Component = Component {
    defaults: || json!({"hc_count": 4, "hc_lowrank": 320}),
    keys: &[
        ("hyper_connection.count",    Count("hc_count")),
        ("hyper_connection.low_rank", Count("hc_lowrank")),
    ],
    renames: &[
        ("_hyper_connection.", "_hc."), ("hyper_connection_mixer.", "output_hc."),
        ("hc_norm.", "norm."), ("input_mix_weight_", ""), ("block_inject_weight", "inject"),
    ],
    tensors: &[
        gain("output_hc.norm", "output_hc_norm", &[STREAMS_DIM]),
        TensorSpec::new("output_hc.down", "output_hc_down", &[RANK, STREAMS_DIM]),
        TensorSpec::new("output_hc.up",   "output_hc_up",   &[STREAMS_DIM, RANK]),
    ],
    layer_tensors: &[
        gain("attn_hc.norm", "hc_attn_norm", &[STREAMS_DIM]),
        gain("mlp_hc.norm",  "hc_ffn_norm",  &[STREAMS_DIM]),
        TensorSpec::new("attn_hc.down",   "hc_attn_down",   &[RANK, STREAMS_DIM]),
        TensorSpec::new("attn_hc.up",     "hc_attn_up",     &[STREAMS_DIM, RANK]),
        TensorSpec::new("attn_hc.inject", "hc_attn_inject", &[N_STREAM, STREAMS_DIM]),
        TensorSpec::new("mlp_hc.down",    "hc_ffn_down",    &[RANK, STREAMS_DIM]),
        TensorSpec::new("mlp_hc.up",      "hc_ffn_up",      &[STREAMS_DIM, RANK]),
        TensorSpec::new("mlp_hc.inject",  "hc_ffn_inject",  &[N_STREAM, STREAMS_DIM]),
    ],
    ..Component::EMPTY
};

#[rustfmt::skip]
static INDEXER: Component = Component {
    only_if: Some("is_full"),
    defaults: || json!({
        "indexer_n_heads": 4, "indexer_head_dim": 256, "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    }),
    derived: &[("indexer_qk_heads", |c| Ok((c.count("indexer_n_heads")? + 1).into()))],
    allowed: |_| Ok(json!({"indexer_kv_heads": [1]})),
    keys: &[
        ("attention.indexer.head_count", Count("indexer_n_heads")),
        ("attention.indexer.key_length", Count("indexer_head_dim")),
        ("attention.indexer.top_k",      Count("indexer_budget")),
        ("attention.compress_ratios",    Computed(block_lengths)),
    ],
    layer_tensors: &[
        gain("self_attn.indexer.q_layernorm", "indexer.q_norm", &[INDEX_DIM]),
        gain("self_attn.indexer.k_layernorm", "indexer.k_norm", &[INDEX_DIM]),
        TensorSpec::new("self_attn.indexer.index_qk_proj", "indexer.q_proj", &[INDEX_Q_DIM, N_EMBD])
            .reshaped_from(INDEX_QK)
            .stored(FirstRows),
        TensorSpec::new("self_attn.indexer.index_qk_proj", "indexer.k_proj", &[INDEX_DIM, N_EMBD])
            .reshaped_from(INDEX_QK)
            .stored(LastRows),
    ],
    ..Component::EMPTY
};

/// The layer that reads the table of n-grams. The table itself is left to [`ngrams`].
#[rustfmt::skip]
static NGRAMS: Component = Component {
    only_if: Some("reads_ngrams"),
    defaults: || json!({
        "ngram_size": 3, "heads_per_ngram": 8, "ple_conv_kernel_size": 4,
        "ngram_vocab_size_base": 20_000_000,
    }),
    derived: &[
        ("ple_embed_dim", |c| Ok(c.count("hidden_size")?.into())),
        (ngrams::LAYER,   ngram_layer),
    ],
    per_layer: |config, layer| {
        Ok(json!({"reads_ngrams": config.get(ngrams::LAYER)? == Some(layer)}))
    },
    layer_tensors: &[
        gain("ple.norm_key",   "ple_norm_key",   &[STREAMS_DIM]),
        gain("ple.norm_query", "ple_norm_query", &[STREAMS_DIM]),
        gain("ple.norm_conv",  "ple_norm_conv",  &[STREAMS_DIM]),
        TensorSpec::new("ple.key_proj",   "ple_key",    &[STREAMS_DIM, NGRAM_DIM]),
        TensorSpec::new("ple.value_proj", "ple_value",  &[N_EMBD, NGRAM_DIM]),
        TensorSpec::new("ple.conv1d",     "ple_conv1d", &[STREAMS_DIM, NGRAM_KERNEL])
            .reshaped_from(&[STREAMS_DIM, &[], NGRAM_KERNEL]),
    ],
    ..Component::EMPTY
};

fn has_sigmoid_gate(config: &Config) -> Result<bool> {
    Ok(config.get::<String>("output_gate_type")?.as_deref() == Some("sigmoid"))
}

/// The number of positions that the indexer pools in each layer, or 0 if the layer has none.
fn block_lengths(config: &Config) -> Result<Option<MetadataValue>> {
    let length = config.count("indexer_compress_ratio")? as i32;
    let layers = linear_layers(config)?.into_iter();
    let lengths = Vec::from_iter(layers.map(|is_linear| if is_linear { 0 } else { length }));
    Ok(Some(lengths[..].into()))
}

/// transformers numbers these layers from 1, and gives each its own table, but a GGUF has only one.
fn ngram_layer(config: &Config) -> Result<Value> {
    const KEY: &str = "ple_layer_ids";
    match config.get::<Vec<usize>>(KEY)?.unwrap_or_default()[..] {
        [] => Ok(Value::Null),
        [number] if (1..=config.layers()?).contains(&number) => Ok((number - 1).into()),
        [_] => Err(config.invalid(KEY)),
        _ => Err(Error::Unsupported(format!(
            "the checkpoint's `{KEY}` names several layers, which a GGUF cannot express; \
             use another model"
        ))),
    }
}
