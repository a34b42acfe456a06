//! Laguna (Poolside): a softplus gate on attention's output. If it has a sliding window, three
//! layers in four do, with more heads and a RoPE of their own.

use kiln_base::Result;
use kiln_ir::Unary;

use crate::models::blocks::{MoeConfig, Rotary, SelfAttention};
use crate::models::net::Net;

pub fn laguna(net: &mut Net) -> Result<()> {
    net.pre_norm_decoder(MoeConfig::UNNORMALIZED_SIGMOID, |net, h| {
        let attention = SelfAttention {
            window: net.window_after_global(0, 4)?,
            output_gate: Some(Unary::Softplus),
            ..SelfAttention::with_qk_norm(Rotary::SCALED_IF_GLOBAL)
        };
        net.attention(h, attention)
    })
}
