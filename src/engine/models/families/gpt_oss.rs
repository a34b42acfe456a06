//! gpt-oss (OpenAI, 2025): attention sinks, a sliding window in every other layer, and experts with
//! biases.

use kiln_base::Result;
use kiln_ir::{Expr, Unary};

use crate::models::blocks::{MoeConfig, Rotary, SelfAttention};
use crate::models::net::Net;

/// The bound at which an expert's gate and up projections are clamped.
const LIMIT: f32 = 7.0;
/// `x * sigmoid(SLOPE * x)` approximates GELU.
const SLOPE: f32 = 1.702;

const ROTARY: Rotary = Rotary {
    scaling: "yarn",
    truncates_yarn: false,
    ..Rotary::HALVES
};

pub fn gpt_oss(net: &mut Net) -> Result<()> {
    let moe = MoeConfig {
        hidden: clamped_swiglu,
        ..MoeConfig::SOFTMAX
    };
    let x = net.embed()?;
    let x = net.layers(x, |net, x| {
        let attention = SelfAttention {
            window: net.window(128, 2)?,
            ..SelfAttention::with(ROTARY)
        };
        let h = net.rms_norm(x, "attn_norm")?;
        let h = net.attention(h, attention)?;
        let x = net.add(x, h)?;

        let h = net.rms_norm(x, "post_attention_norm")?;
        let h = net.dense_or_experts(h, moe)?;
        net.add(x, h)
    })?;
    let x = net.rms_norm(x, "output_norm")?;
    net.finish(x)
}

pub fn clamped_swiglu(gate: Expr, up: Expr) -> Expr {
    let gate = gate.min(LIMIT);
    gate.clone() * (gate * SLOPE).apply(Unary::Sigmoid) * (up.min(LIMIT).max(-LIMIT) + 1.0)
}
