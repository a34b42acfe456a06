//! Hunyuan (Tencent, 2025), dense or MoE, whose QK norm follows RoPE.

use kiln_base::Result;

use crate::models::blocks::{MoeConfig, Rotary, SelfAttention};
use crate::models::net::Net;

pub fn hunyuan(net: &mut Net) -> Result<()> {
    let attention = SelfAttention {
        norms_after_rope: true,
        ..SelfAttention::with_qk_norm(Rotary::HALVES)
    };
    net.pre_norm_decoder(MoeConfig::SOFTMAX, |net, h| net.attention(h, attention))
}
