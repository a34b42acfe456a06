//! BERT: an encoder for embeddings, without the heads that it was trained with, or a reranker.

use serde_json::{Map, Value, json};

use super::common::{N_EMBD, N_FF, N_VOCAB};
use super::table::Setting::{Count, Flag, Number};
use super::table::{Component, DimSpec, Family, Positions, TensorSpec};

const N_CTX: DimSpec = &["max_position_embeddings"];
const N_TYPES: DimSpec = &["type_vocab_size"];

pub static BERT: Family = Family {
    classes: &["BertModel", "BertForMaskedLM", "BertForPreTraining"],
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
    keys: &[("pooling_type", Count("rank_pooling"))],
    tensors: &[
        TensorSpec::new("pooler.dense", "cls",        &[N_EMBD, N_EMBD]),
        TensorSpec::new("classifier",   "cls.output", &[&["labels"], N_EMBD]),
    ],
    ..Component::EMPTY
};

#[rustfmt::skip]
static ENCODER: Component = Component {
    defaults: || json!({"type_vocab_size": 2, "layer_norm_eps": 1e-12}),
    derived: &[],
    allowed: |_| Ok(json!({
        "hidden_act": ["gelu"], "position_embedding_type": ["absolute"], "is_decoder": [false],
    })),
    keys: &[
        ("block_count",                  Count("num_hidden_layers")),
        ("context_length",               Count("max_position_embeddings")),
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
        TensorSpec::new("embeddings.position_embeddings",   "position_embd",   &[N_CTX, N_EMBD]),
        TensorSpec::new("embeddings.token_type_embeddings", "token_types",     &[N_TYPES, N_EMBD]),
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
