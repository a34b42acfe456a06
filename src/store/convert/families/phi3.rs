//! Phi-3 and Phi-4, whose projections are fused in the GGUF as they are in the checkpoint.

use kiln_base::Result;
use serde_json::{Value, json};

use super::common::*;
use super::table::Setting::Count;
use super::table::{Component, Family, Positions, TensorSpec, always};
use crate::convert::config::Config;

#[rustfmt::skip]
pub static PHI3: Family = Family {
    classes: &["Phi3ForCausalLM"],
    only_if: always,
    architecture: "phi3",
    positions: Positions::Rotary(&["longrope", "su"]),
    layers: "layers",
    towers: &[],
    components: &[
        &Component {
            defaults: || json!({"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}),
            ..Component::EMPTY
        },
        &DECODER, &NORMS, &FUSED, &WINDOW, &SILU, &OUTPUT,
    ],
};

#[rustfmt::skip]
static FUSED: Component = Component {
    derived: &[
        ("qkv_heads", |c| {
            Ok((c.count("num_attention_heads")? + 2 * c.count("num_key_value_heads")?).into())
        }),
        ("gate_up_size", |c| Ok((2 * c.count("intermediate_size")?).into())),
        ("rotary_dim", rotary_dim),
    ],
    keys: &[("rope.scaling.original_context_length", Count("original_max_position_embeddings"))],
    layer_tensors: &[
        TensorSpec::new("self_attn.qkv_proj", "attn_qkv",    &[&["qkv_heads", "head_dim"], N_EMBD]),
        TensorSpec::new("self_attn.o_proj",   "attn_output", &[N_EMBD, Q_DIM]),
        TensorSpec::new("mlp.gate_up_proj",   "ffn_up",      &[&["gate_up_size"], N_EMBD]),
        TensorSpec::new("mlp.down_proj",      "ffn_down",    &[N_EMBD, N_FF]),
    ],
    ..Component::EMPTY
};

fn rotary_dim(config: &Config) -> Result<Value> {
    const KEY: &str = "partial_rotary_factor";
    let section = config.section("rope_parameters")?;
    let place = section.as_ref().filter(|section| section.has(KEY));
    let share: f64 = place.unwrap_or(config).get(KEY)?.unwrap_or(1.0);
    Ok(((config.count("head_dim")? as f64 * share) as u64).into())
}
