//! GPT-2, whose `Conv1D` layers store their matrices transposed.

use serde_json::json;

use super::common::{N_EMBD, N_VOCAB, OUTPUT};
use super::table::Setting::{Count, Number};
use super::table::{Component, DimSpec, Family, Positions, TensorSpec, always};

const N_FF: DimSpec = &["n_inner"];

pub static GPT2: Family = Family {
    classes: &["GPT2LMHeadModel"],
    only_if: always,
    architecture: "gpt2",
    positions: Positions::Learned,
    layers: "h",
    towers: &[],
    components: &[&BODY, &OUTPUT],
};

#[rustfmt::skip]
static BODY: Component = Component {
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
    renames: &[("transformer.", "")],
    // These hold the causal mask, which old checkpoints store.
    ignored: &[".attn.bias", ".attn.masked_bias"],
    tensors: &[
        TensorSpec::new("wte",  "token_embd",    &[N_VOCAB, N_EMBD]),
        TensorSpec::new("wpe",  "position_embd", &[&["n_positions"], N_EMBD]),
        TensorSpec::new("ln_f", "output_norm",   &[N_EMBD]),
    ],
    layer_tensors: &[
        TensorSpec::new("ln_1",        "attn_norm",   &[N_EMBD]),
        TensorSpec::new("attn.c_attn", "attn_qkv",    &[&["qkv_size"], N_EMBD]).transposed(),
        TensorSpec::new("attn.c_proj", "attn_output", &[N_EMBD, N_EMBD]).transposed(),
        TensorSpec::new("ln_2",        "ffn_norm",    &[N_EMBD]),
        TensorSpec::new("mlp.c_fc",    "ffn_up",      &[N_FF, N_EMBD]).transposed(),
        TensorSpec::new("mlp.c_proj",  "ffn_down",    &[N_EMBD, N_FF]).transposed(),
    ],
    ..Component::EMPTY
};
