//! GPT-2, whose `Conv1D` layers store their matrices transposed.

use serde_json::json;

use super::common::{OUTPUT, VOCAB, WIDTH};
use super::table::Setting::{Count, Number};
use super::table::Storage::Transposed;
use super::table::{Dim, Family, Part, Positions, Tensor};

const INNER: Dim = &["n_inner"];

pub static GPT2: Family = Family {
    classes: &["GPT2LMHeadModel"],
    architecture: "gpt2",
    positions: Positions::Learned,
    layers: "h",
    parts: &[&BODY, &OUTPUT],
};

#[rustfmt::skip]
static BODY: Part = Part {
    defaults: || json!({
        "n_positions": 1024, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": true,
    }),
    derived: &[
        ("num_hidden_layers", |c| Ok(c.count("n_layer")?.into())),
        ("hidden_size",       |c| Ok(c.count("n_embd")?.into())),
        ("n_inner",           |c| Ok((4 * c.count("n_embd")?).into())),
        ("qkv_size",          |c| Ok((3 * c.count("n_embd")?).into())),
    ],
    allowed: |_| Ok(json!({
        "activation_function": ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"],
        "scale_attn_weights": [true], "scale_attn_by_inverse_layer_idx": [false],
    })),
    keys: &[
        ("block_count",                  Count("num_hidden_layers")),
        ("context_length",               Count("n_positions")),
        ("embedding_length",             Count("hidden_size")),
        ("feed_forward_length",          Count("n_inner")),
        ("attention.head_count",         Count("n_head")),
        ("attention.layer_norm_epsilon", Number("layer_norm_epsilon")),
    ],
    respell: &[("transformer.", "")],
    // These hold the causal mask, which old checkpoints store.
    ignored: &[".attn.bias", ".attn.masked_bias"],
    tensors: &[
        Tensor::new("wte",  "token_embd",    &[VOCAB, WIDTH]),
        Tensor::new("wpe",  "position_embd", &[&["n_positions"], WIDTH]),
        Tensor::new("ln_f", "output_norm",   &[WIDTH]),
    ],
    layer_tensors: &[
        Tensor::new("ln_1",        "attn_norm",   &[WIDTH]),
        Tensor::new("attn.c_attn", "attn_qkv",    &[&["qkv_size"], WIDTH]).stored(Transposed),
        Tensor::new("attn.c_proj", "attn_output", &[WIDTH, WIDTH]).stored(Transposed),
        Tensor::new("ln_2",        "ffn_norm",    &[WIDTH]),
        Tensor::new("mlp.c_fc",    "ffn_up",      &[INNER, WIDTH]).stored(Transposed),
        Tensor::new("mlp.c_proj",  "ffn_down",    &[WIDTH, INNER]).stored(Transposed),
    ],
};
