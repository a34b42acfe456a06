//! BERT: an encoder for embeddings, without the heads that it was trained with, or a reranker.

use serde_json::{Map, Value, json};

use super::common::{INNER, VOCAB, WIDTH};
use super::table::Setting::{Count, Flag, Number};
use super::table::{Dim, Family, Part, Positions, Tensor};

const POSITIONS: Dim = &["max_position_embeddings"];
const TYPES: Dim = &["type_vocab_size"];

pub static BERT: Family = Family {
    classes: &["BertModel", "BertForMaskedLM", "BertForPreTraining"],
    architecture: "bert",
    positions: Positions::Learned,
    layers: "encoder.layer",
    parts: &[&ENCODER, &NO_HEADS],
};

pub static CROSS_ENCODER: Family = Family {
    classes: &["BertForSequenceClassification"],
    parts: &[&ENCODER, &SCORE],
    ..BERT
};

static NO_HEADS: Part = Part {
    ignored: &["pooler.", "cls.predictions.", "cls.seq_relationship."],
    ..Part::EMPTY
};

#[rustfmt::skip]
static SCORE: Part = Part {
    derived: &[
        ("labels", |config| {
            let labels = config.get::<Map<String, Value>>("id2label")?;
            Ok(json!(labels.map_or(2, |labels| labels.len())))
        }),
        ("rank_pooling", |_| Ok(json!(4))),
    ],
    keys: &[("pooling_type", Count("rank_pooling"))],
    tensors: &[
        Tensor::new("pooler.dense", "cls",        &[WIDTH, WIDTH]),
        Tensor::new("classifier",   "cls.output", &[&["labels"], WIDTH]),
    ],
    ..Part::EMPTY
};

#[rustfmt::skip]
static ENCODER: Part = Part {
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
    respell: &[("bert.", ""), (".gamma", ".weight"), (".beta", ".bias")],
    ignored: &["embeddings.position_ids"],
    tensors: &[
        Tensor::new("embeddings.word_embeddings",       "token_embd",      &[VOCAB, WIDTH]),
        Tensor::new("embeddings.position_embeddings",   "position_embd",   &[POSITIONS, WIDTH]),
        Tensor::new("embeddings.token_type_embeddings", "token_types",     &[TYPES, WIDTH]),
        Tensor::new("embeddings.LayerNorm",             "token_embd_norm", &[WIDTH]),
    ],
    layer_tensors: &[
        Tensor::new("attention.self.query",       "attn_q",            &[WIDTH, WIDTH]),
        Tensor::new("attention.self.key",         "attn_k",            &[WIDTH, WIDTH]),
        Tensor::new("attention.self.value",       "attn_v",            &[WIDTH, WIDTH]),
        Tensor::new("attention.output.dense",     "attn_output",       &[WIDTH, WIDTH]),
        Tensor::new("attention.output.LayerNorm", "attn_output_norm",  &[WIDTH]),
        Tensor::new("intermediate.dense",         "ffn_up",            &[INNER, WIDTH]),
        Tensor::new("output.dense",               "ffn_down",          &[WIDTH, INNER]),
        Tensor::new("output.LayerNorm",           "layer_output_norm", &[WIDTH]),
    ],
};
