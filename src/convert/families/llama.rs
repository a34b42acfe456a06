//! Llama, and the models that share its architecture.

use super::Setting::{Count, Number};
use super::{Dim, Family, Tensor};

const VOCAB: Dim = &["vocab_size"];
const WIDTH: Dim = &["hidden_size"];
const INNER: Dim = &["intermediate_size"];
const QUERIES: Dim = &["num_attention_heads", "head_dim"];
const KEYS: Dim = &["num_key_value_heads", "head_dim"];

#[rustfmt::skip]
pub static LLAMA: Family = Family {
    classes: &["LlamaForCausalLM", "MistralForCausalLM"],
    architecture: "llama",
    defaults: &[
        ("num_key_value_heads", |c| Ok(c.count("num_attention_heads")?.into())),
        ("head_dim", |c| Ok((c.count("hidden_size")? / c.count("num_attention_heads")?).into())),
        ("max_position_embeddings", |_| Ok(2048.into())),
        ("rms_norm_eps", |_| Ok(1e-6.into())),
    ],
    fixed: &[("hidden_act", "silu")],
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
        ("rope.dimension_count",             Count("head_dim")),
    ],
    tensors: &[
        Tensor::new("model.embed_tokens", "token_embd",  &[VOCAB, WIDTH]),
        Tensor::new("model.norm",         "output_norm", &[WIDTH]),
        Tensor::new("lm_head",            "output",      &[VOCAB, WIDTH])
            .optional_if("tie_word_embeddings"),
    ],
    layer_prefix: "model.layers",
    layer_tensors: &[
        Tensor::new("input_layernorm",          "attn_norm",   &[WIDTH]),
        Tensor::new("self_attn.q_proj",         "attn_q",      &[QUERIES, WIDTH]).rotary(),
        Tensor::new("self_attn.k_proj",         "attn_k",      &[KEYS, WIDTH]).rotary(),
        Tensor::new("self_attn.v_proj",         "attn_v",      &[KEYS, WIDTH]),
        Tensor::new("self_attn.o_proj",         "attn_output", &[WIDTH, QUERIES]),
        Tensor::new("post_attention_layernorm", "ffn_norm",    &[WIDTH]),
        Tensor::new("mlp.gate_proj",            "ffn_gate",    &[INNER, WIDTH]),
        Tensor::new("mlp.up_proj",              "ffn_up",      &[INNER, WIDTH]),
        Tensor::new("mlp.down_proj",            "ffn_down",    &[WIDTH, INNER]),
    ],
    ignored: &["rotary_emb.inv_freq"],
};
