//! Qwen 2 and 3, and their mixture-of-experts (MoE) variants.

use serde_json::json;

use super::common::*;
use super::table::Setting::Count;
use super::table::{Dim, Family, Part, Positions, Tensor};

const SHARED: Dim = &["shared_expert_intermediate_size"];

#[rustfmt::skip]
pub static QWEN2: Family = Family {
    classes: &["Qwen2ForCausalLM", "Qwen2Model"],
    architecture: "qwen2",
    positions: Positions::Rotary(&["linear", "yarn"]),
    layers: "layers",
    parts: &[&QWEN, &DECODER, &NORMS, &ATTENTION, &FEED_FORWARD, &SILU, &OUTPUT],
};

#[rustfmt::skip]
pub static QWEN2_MOE: Family = Family {
    classes: &["Qwen2MoeForCausalLM"],
    architecture: "qwen2moe",
    parts: &[&QWEN, &DECODER, &NORMS, &ATTENTION, &EXPERTS, &SHARED_EXPERT, &SILU, &OUTPUT],
    ..QWEN2
};

#[rustfmt::skip]
pub static QWEN3: Family = Family {
    classes: &["Qwen3ForCausalLM", "Qwen3Model"],
    architecture: "qwen3",
    parts: &[
        &Part { defaults: || json!({"head_dim": 128}), ..Part::EMPTY },
        &QWEN, &DECODER, &NORMS, &ATTENTION, &HEAD_NORMS, &FEED_FORWARD, &SILU, &OUTPUT,
    ],
    ..QWEN2
};

#[rustfmt::skip]
pub static QWEN3_MOE: Family = Family {
    classes: &["Qwen3MoeForCausalLM"],
    architecture: "qwen3moe",
    parts: &[
        &Part {
            defaults: || json!({"norm_topk_prob": false}),
            allowed: |_| Ok(json!({"norm_topk_prob": [true]})),
            ..Part::EMPTY
        },
        &QWEN, &DECODER, &NORMS, &ATTENTION, &HEAD_NORMS, &EXPERTS, &SILU, &OUTPUT,
    ],
    ..QWEN2
};

#[rustfmt::skip]
static QWEN: Part = Part {
    allowed: |_| Ok(json!({
        "use_sliding_window": [false], "decoder_sparse_step": [1], "mlp_only_layers": [[]],
    })),
    ..Part::EMPTY
};

static HEAD_NORMS: Part = Part {
    layer_tensors: &[
        Tensor::new("self_attn.q_norm", "attn_q_norm", &[HEAD]),
        Tensor::new("self_attn.k_norm", "attn_k_norm", &[HEAD]),
    ],
    ..Part::EMPTY
};

#[rustfmt::skip]
static SHARED_EXPERT: Part = Part {
    allowed: |_| Ok(json!({"norm_topk_prob": [false]})),
    keys: &[("expert_shared_feed_forward_length", Count("shared_expert_intermediate_size"))],
    layer_tensors: &[
        Tensor::new("mlp.shared_expert_gate",      "ffn_gate_inp_shexp", &[&[], WIDTH]),
        Tensor::new("mlp.shared_expert.gate_proj", "ffn_gate_shexp",     &[SHARED, WIDTH]),
        Tensor::new("mlp.shared_expert.up_proj",   "ffn_up_shexp",       &[SHARED, WIDTH]),
        Tensor::new("mlp.shared_expert.down_proj", "ffn_down_shexp",     &[WIDTH, SHARED]),
    ],
    ..Part::EMPTY
};
