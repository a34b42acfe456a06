//! Qwen 2 and 3, their mixture-of-experts (MoE) variants, and Qwen3-VL.

use kiln_base::Result;
use kiln_formats::gguf::MetadataValue;
use serde_json::json;

use super::common::*;
use super::qwen_vision;
use super::table::Setting::{Computed, Count};
use super::table::{Component, DimSpec, Family, Positions, TensorSpec, always};
use crate::convert::config::Config;
use crate::convert::rope;

const SHARED: DimSpec = &["shared_expert_intermediate_size"];

#[rustfmt::skip]
pub static QWEN2: Family = Family {
    classes: &["Qwen2ForCausalLM", "Qwen2Model"],
    only_if: always,
    architecture: "qwen2",
    positions: Positions::Rotary(&["linear", "yarn"]),
    layers: "layers",
    towers: &[],
    components: &[&QWEN, &DECODER, &NORMS, &ATTENTION, &FEED_FORWARD, &SILU, &OUTPUT],
};

#[rustfmt::skip]
pub static QWEN2_MOE: Family = Family {
    classes: &["Qwen2MoeForCausalLM"],
    architecture: "qwen2moe",
    components: &[
        &Component { allowed: |_| Ok(json!({"norm_topk_prob": [false]})), ..Component::EMPTY },
        &QWEN, &DECODER, &NORMS, &ATTENTION, &EXPERTS, &SHARED_EXPERT, &SILU, &OUTPUT,
    ],
    ..QWEN2
};

#[rustfmt::skip]
pub static QWEN3: Family = Family {
    classes: &["Qwen3ForCausalLM", "Qwen3Model"],
    architecture: "qwen3",
    components: &[
        &Component { defaults: || json!({"head_dim": 128}), ..Component::EMPTY },
        &QWEN, &DECODER, &NORMS, &ATTENTION, &HEAD_NORMS, &FEED_FORWARD, &SILU, &OUTPUT,
    ],
    ..QWEN2
};

#[rustfmt::skip]
pub static QWEN3_MOE: Family = Family {
    classes: &["Qwen3MoeForCausalLM"],
    architecture: "qwen3moe",
    components: &[
        &Component {
            defaults: || json!({"norm_topk_prob": false}),
            allowed: |_| Ok(json!({"norm_topk_prob": [true]})),
            ..Component::EMPTY
        },
        &QWEN, &DECODER, &NORMS, &ATTENTION, &HEAD_NORMS, &EXPERTS, &SILU, &OUTPUT,
    ],
    ..QWEN2
};

#[rustfmt::skip]
pub static QWEN3_VL: Family = Family {
    classes: &["Qwen3VLForConditionalGeneration"],
    architecture: "qwen3vl",
    towers: &[&qwen_vision::VISION, &qwen_vision::DEEPSTACK],
    components: &[
        &Component {
            defaults: || json!({"head_dim": 128, "rope_theta": 5e5}),
            keys: &[
                ("rope.dimension_sections", Computed(|c| rope_sections(c, [24, 20, 20]))),
                ("n_deepstack_layers",      Computed(deepstack_count)),
            ],
            renames: &[("language_model.", "")],
            ..Component::EMPTY
        },
        &QWEN, &DECODER, &NORMS, &ATTENTION, &HEAD_NORMS, &FEED_FORWARD, &SILU, &OUTPUT,
    ],
    ..QWEN2
};

#[rustfmt::skip]
pub static QWEN: Component = Component {
    allowed: |_| Ok(json!({
        "use_sliding_window": [false], "decoder_sparse_step": [1], "mlp_only_layers": [[]],
    })),
    ..Component::EMPTY
};

#[rustfmt::skip]
pub static SHARED_EXPERT: Component = Component {
    keys: &[("expert_shared_feed_forward_length", Count("shared_expert_intermediate_size"))],
    layer_tensors: &[
        TensorSpec::new("mlp.shared_expert_gate",      "ffn_gate_inp_shexp", &[&[], N_EMBD]),
        TensorSpec::new("mlp.shared_expert.gate_proj", "ffn_gate_shexp",     &[SHARED, N_EMBD]),
        TensorSpec::new("mlp.shared_expert.up_proj",   "ffn_up_shexp",       &[SHARED, N_EMBD]),
        TensorSpec::new("mlp.shared_expert.down_proj", "ffn_down_shexp",     &[N_EMBD, SHARED]),
    ],
    ..Component::EMPTY
};

/// The number of pairs that M-RoPE rotates by time, height and width. GGUF has a fourth axis.
pub fn rope_sections(config: &Config, default: [u16; 3]) -> Result<Option<MetadataValue>> {
    let sections = rope::settings(config)?.map(|rope| rope.get("mrope_section"));
    let [time, height, width] = sections.transpose()?.flatten().unwrap_or(default);
    Ok(Some([time, height, width, 0].map(i32::from)[..].into()))
}

fn deepstack_count(config: &Config) -> Result<Option<MetadataValue>> {
    let vision = config.section("vision_config")?;
    let layers = vision
        .as_ref()
        .map(qwen_vision::deepstack_layers)
        .transpose()?;
    Ok(Some((layers.unwrap_or_default().len() as u32).into()))
}
