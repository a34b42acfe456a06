//! BERT, RoBERTa, XLM-RoBERTa and MPNet: an encoder for embeddings, without the heads that it was
//! trained with, or a reranker.

use std::collections::BTreeMap;

use kiln_base::Result;
use kiln_formats::gguf::{MetadataValue, StringArray};
use serde_json::{Map, Value, json};

use super::common::{N_EMBD, N_FF, N_VOCAB};
use super::table::Setting::{Computed, Count, Flag, Number};
use super::table::Storage::LastRows;
use super::table::{Component, DimSpec, Family, Positions, TensorSpec, always};
use crate::convert::config::Config;

const N_CTX: DimSpec = &["usable_positions"];
const N_TYPES: DimSpec = &["type_vocab_size"];

pub static BERT: Family = Family {
    classes: &["BertModel", "BertForMaskedLM", "BertForPreTraining"],
    only_if: always,
    architecture: "bert",
    positions: Positions::Learned,
    layers: "encoder.layer",
    towers: &[],
    components: &[&ENCODER, &NO_HEADS],
};

pub static CROSS_ENCODER: Family = Family {
    classes: &["BertForSequenceClassification"],
    components: &[&ENCODER, &SCORE],
    ..BERT
};

#[rustfmt::skip]
pub static ROBERTA: Family = Family {
    classes: &["XLMRobertaModel", "XLMRobertaForMaskedLM", "RobertaModel", "RobertaForMaskedLM"],
    components: &[&ROBERTAS, &ENCODER],
    ..BERT
};

#[rustfmt::skip]
pub static ROBERTA_RERANKER: Family = Family {
    classes: &["XLMRobertaForSequenceClassification", "RobertaForSequenceClassification"],
    components: &[&ROBERTAS, &ENCODER, &SCORE],
    ..BERT
};

pub static MPNET: Family = Family {
    classes: &["MPNetModel", "MPNetForMaskedLM"],
    architecture: "mpnet",
    components: &[&RELATIVE_BIAS, &ROBERTAS, &ENCODER],
    ..BERT
};

/// MPNet has no token types. It adds T5's bias for relative positions to its attention scores, from
/// one table for all layers.
#[rustfmt::skip]
static RELATIVE_BIAS: Component = Component {
    defaults: || json!({"relative_attention_num_buckets": 32, "has_token_types": false}),
    // transformers uses these two values whatever the settings say.
    allowed: |_| Ok(json!({"relative_attention_num_buckets": [32], "pad_token_id": [1]})),
    keys: &[("attention.relative_buckets_count", Count("relative_attention_num_buckets"))],
    renames: &[
        ("mpnet.", ""),
        ("attn.q.", "self.query."),
        ("attn.k.", "self.key."),
        ("attn.v.", "self.value."),
        ("attn.o.", "output.dense."),
        ("attention.LayerNorm.", "attention.output.LayerNorm."),
    ],
    tensors: &[TensorSpec::new(
        "encoder.relative_attention_bias",
        "attn_rel_b",
        &[&["relative_attention_num_buckets"], &["num_attention_heads"]],
    )],
    ..Component::EMPTY
};

#[rustfmt::skip]
static ROBERTAS: Component = Component {
    derived: &[("usable_positions", positions_after_padding)],
    // The first layer of the classifier does the work of BERT's pooler.
    renames: &[
        ("roberta.", ""),
        ("classifier.dense.", "pooler.dense."),
        ("classifier.out_proj.", "classifier."),
    ],
    ignored: &["pooler.", "lm_head."],
    ..Component::EMPTY
};

static NO_HEADS: Component = Component {
    ignored: &["pooler.", "cls.predictions.", "cls.seq_relationship."],
    ..Component::EMPTY
};

#[rustfmt::skip]
static SCORE: Component = Component {
    derived: &[
        ("labels", |config| {
            let labels = config.get::<Map<String, Value>>("id2label")?;
            Ok(json!(labels.map_or(2, |labels| labels.len())))
        }),
        ("rank_pooling", |_| Ok(json!(4))),
    ],
    keys: &[
        ("pooling_type",             Count("rank_pooling")),
        ("classifier.output_labels", Computed(labels)),
    ],
    tensors: &[
        TensorSpec::new("pooler.dense", "cls",        &[N_EMBD, N_EMBD]),
        TensorSpec::new("classifier",   "cls.output", &[&["labels"], N_EMBD]),
    ],
    ..Component::EMPTY
};

#[rustfmt::skip]
static ENCODER: Component = Component {
    defaults: || json!({"type_vocab_size": 2, "layer_norm_eps": 1e-12, "has_token_types": true}),
    derived: &[("usable_positions", |c| Ok(c.count("max_position_embeddings")?.into()))],
    allowed: |_| Ok(json!({
        "hidden_act": ["gelu"], "position_embedding_type": ["absolute"], "is_decoder": [false],
    })),
    keys: &[
        ("block_count",                  Count("num_hidden_layers")),
        ("context_length",               Count("usable_positions")),
        ("embedding_length",             Count("hidden_size")),
        ("feed_forward_length",          Count("intermediate_size")),
        ("attention.head_count",         Count("num_attention_heads")),
        ("attention.layer_norm_epsilon", Number("layer_norm_eps")),
        ("attention.causal",             Flag(false)),
    ],
    renames: &[("bert.", ""), (".gamma", ".weight"), (".beta", ".bias")],
    ignored: &["embeddings.position_ids"],
    tensors: &[
        TensorSpec::new("embeddings.word_embeddings",       "token_embd",      &[N_VOCAB, N_EMBD]),
        TensorSpec::new("embeddings.position_embeddings",   "position_embd",   &[N_CTX, N_EMBD])
            .reshaped_from(&[&["max_position_embeddings"], N_EMBD])
            .stored(LastRows),
        TensorSpec::new("embeddings.token_type_embeddings", "token_types",     &[N_TYPES, N_EMBD])
            .only_if("has_token_types"),
        TensorSpec::new("embeddings.LayerNorm",             "token_embd_norm", &[N_EMBD]),
    ],
    layer_tensors: &[
        TensorSpec::new("attention.self.query",       "attn_q",            &[N_EMBD, N_EMBD]),
        TensorSpec::new("attention.self.key",         "attn_k",            &[N_EMBD, N_EMBD]),
        TensorSpec::new("attention.self.value",       "attn_v",            &[N_EMBD, N_EMBD]),
        TensorSpec::new("attention.output.dense",     "attn_output",       &[N_EMBD, N_EMBD]),
        TensorSpec::new("attention.output.LayerNorm", "attn_output_norm",  &[N_EMBD]),
        TensorSpec::new("intermediate.dense",         "ffn_up",            &[N_FF, N_EMBD]),
        TensorSpec::new("output.dense",               "ffn_down",          &[N_EMBD, N_FF]),
        TensorSpec::new("output.LayerNorm",           "layer_output_norm", &[N_EMBD]),
    ],
    ..Component::EMPTY
};

/// RoBERTa numbers its positions from the one after the id of its padding token.
fn positions_after_padding(config: &Config) -> Result<Value> {
    const KEY: &str = "pad_token_id";
    let last = config.count("max_position_embeddings")? - 1;
    let usable = last.checked_sub(config.get(KEY)?.unwrap_or(1));
    let usable = usable.filter(|&usable| usable > 0);
    usable.map(Value::from).ok_or(config.invalid(KEY))
}

/// llama.cpp counts a classifier's outputs by these.
fn labels(config: &Config) -> Result<Option<MetadataValue>> {
    let labels = config.get::<BTreeMap<usize, String>>("id2label")?;
    let labels = labels.unwrap_or_else(|| [0, 1].map(|id| (id, format!("LABEL_{id}"))).into());
    Ok(Some(StringArray::from_iter(labels.values()).into()))
}
