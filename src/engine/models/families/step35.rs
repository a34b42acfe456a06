//! Step 3.5 (StepFun): a gate on each head's output, clamped experts, and sliding-window layers
//! with more heads and a RoPE of their own.

use kiln_base::Result;
use kiln_ir::{NormKind, Unary};

use crate::models::blocks::{Clamp, MoeConfig, QkNorm, Rotary, SelfAttention};
use crate::models::net::Net;

const MOE: MoeConfig = MoeConfig {
    clamp: Some(Clamp::AfterActivation),
    ..MoeConfig::UNNORMALIZED_SIGMOID
};

const ROTARY: Rotary = Rotary {
    halves_global_dims: true,
    ..Rotary::SCALED_IF_GLOBAL
};

pub fn step35(net: &mut Net) -> Result<()> {
    net.pre_norm_decoder(MOE, |net, h| {
        let attention = SelfAttention {
            window: net.window(0, 0)?,
            qk_norm: net.if_qk_norm(QkNorm::Heads(NormKind::Rms)),
            output_gate: net.has("attn_gate").then_some(Unary::Sigmoid),
            ..SelfAttention::with(ROTARY)
        };
        net.attention(h, attention)
    })
}
