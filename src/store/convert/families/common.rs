//! The components that several families share.

use serde_json::json;

use super::table::Setting::{Count, CountIfSet, Number};
use super::table::Storage::PerExpert;
use super::table::{Dim, Part, Tensor};

pub const VOCAB: Dim = &["vocab_size"];
pub const WIDTH: Dim = &["hidden_size"];
pub const INNER: Dim = &["intermediate_size"];
pub const HEAD: Dim = &["head_dim"];
pub const QUERIES: Dim = &["num_attention_heads", "head_dim"];
pub const KEYS: Dim = &["num_key_value_heads", "head_dim"];
const EXPERT_COUNT: Dim = &["num_experts"];
const EXPERT_INNER: Dim = &["moe_intermediate_size"];

/// The hyperparameters and the token embedding of a Llama-style decoder.
#[rustfmt::skip]
pub static DECODER: Part = Part {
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
    respell: &[("model.", "")],
    ignored: &["rotary_emb.inv_freq"],
    tensors: &[Tensor::new("embed_tokens", "token_embd", &[VOCAB, WIDTH])],
    ..Part::EMPTY
};

pub static OUTPUT: Part = Part {
    tensors: &[Tensor::new("lm_head", "output", &[VOCAB, WIDTH]).optional_if("tie_word_embeddings")],
    ..Part::EMPTY
};

#[rustfmt::skip]
pub static NORMS: Part = Part {
    tensors: &[Tensor::new("norm", "output_norm", &[WIDTH])],
    layer_tensors: &[
        Tensor::new("input_layernorm",          "attn_norm", &[WIDTH]),
        Tensor::new("post_attention_layernorm", "ffn_norm",  &[WIDTH]),
    ],
    ..Part::EMPTY
};

#[rustfmt::skip]
pub static ATTENTION: Part = Part {
    layer_tensors: &[
        Tensor::new("self_attn.q_proj", "attn_q",      &[QUERIES, WIDTH]),
        Tensor::new("self_attn.k_proj", "attn_k",      &[KEYS, WIDTH]),
        Tensor::new("self_attn.v_proj", "attn_v",      &[KEYS, WIDTH]),
        Tensor::new("self_attn.o_proj", "attn_output", &[WIDTH, QUERIES]),
    ],
    ..Part::EMPTY
};

pub static WINDOW: Part = Part {
    keys: &[("attention.sliding_window", CountIfSet("sliding_window"))],
    ..Part::EMPTY
};

pub static SILU: Part = Part {
    allowed: |_| Ok(json!({"hidden_act": ["silu", "swish"]})),
    ..Part::EMPTY
};

#[rustfmt::skip]
pub static FEED_FORWARD: Part = Part {
    layer_tensors: &[
        Tensor::new("mlp.gate_proj", "ffn_gate", &[INNER, WIDTH]),
        Tensor::new("mlp.up_proj",   "ffn_up",   &[INNER, WIDTH]),
        Tensor::new("mlp.down_proj", "ffn_down", &[WIDTH, INNER]),
    ],
    ..Part::EMPTY
};

#[rustfmt::skip]
pub static EXPERTS: Part = Part {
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
        Tensor::new("mlp.gate", "ffn_gate_inp", &[EXPERT_COUNT, WIDTH]),
        Tensor::new("mlp.experts.*.gate_proj", "ffn_gate_exps", INTO_EXPERTS).stored(PerExpert),
        Tensor::new("mlp.experts.*.up_proj",   "ffn_up_exps",   INTO_EXPERTS).stored(PerExpert),
        Tensor::new("mlp.experts.*.down_proj", "ffn_down_exps", FROM_EXPERTS).stored(PerExpert),
    ],
    ..Part::EMPTY
};

const INTO_EXPERTS: &[Dim] = &[EXPERT_COUNT, EXPERT_INNER, WIDTH];
const FROM_EXPERTS: &[Dim] = &[EXPERT_COUNT, WIDTH, EXPERT_INNER];
