//! Llama, Mistral and Mixtral, all of which have the architecture `llama` in GGUF.

use serde_json::json;

use super::common::*;
use super::table::Storage::SplitHeads;
use super::table::{Family, Part, Positions, Tensor};

#[rustfmt::skip]
pub static LLAMA: Family = Family {
    classes: &["LlamaForCausalLM"],
    architecture: "llama",
    positions: Positions::Rotary(&["linear", "yarn", "llama3"]),
    layers: "layers",
    parts: &[
        &Part { defaults: || json!({"max_position_embeddings": 2048}), ..Part::EMPTY },
        &DECODER, &NORMS, &LLAMA_ATTENTION, &FEED_FORWARD, &SILU, &OUTPUT,
    ],
};

#[rustfmt::skip]
pub static MISTRAL: Family = Family {
    classes: &["MistralForCausalLM"],
    parts: &[
        &Part { defaults: || json!({"sliding_window": 4096}), ..Part::EMPTY },
        &DECODER, &NORMS, &LLAMA_ATTENTION, &WINDOW, &FEED_FORWARD, &SILU, &OUTPUT,
    ],
    ..LLAMA
};

#[rustfmt::skip]
pub static MIXTRAL: Family = Family {
    classes: &["MixtralForCausalLM"],
    parts: &[
        &Part {
            defaults: || json!({"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts_per_tok": 2}),
            respell: &[
                ("block_sparse_moe", "mlp"),
                (".w1.", ".gate_proj."),
                (".w2.", ".down_proj."),
                (".w3.", ".up_proj."),
            ],
            ..Part::EMPTY
        },
        &DECODER, &NORMS, &LLAMA_ATTENTION, &WINDOW, &EXPERTS, &SILU, &OUTPUT,
    ],
    ..LLAMA
};

#[rustfmt::skip]
static LLAMA_ATTENTION: Part = Part {
    layer_tensors: &[
        Tensor::new("self_attn.q_proj", "attn_q",      &[QUERIES, WIDTH]).stored(SplitHeads),
        Tensor::new("self_attn.k_proj", "attn_k",      &[KEYS, WIDTH]).stored(SplitHeads),
        Tensor::new("self_attn.v_proj", "attn_v",      &[KEYS, WIDTH]),
        Tensor::new("self_attn.o_proj", "attn_output", &[WIDTH, QUERIES]),
    ],
    ..Part::EMPTY
};
