//! Seed-OSS (ByteDance, 2025): Qwen 2's layers, with another name for the second norm.

use kiln_base::Result;
use kiln_ir::Unary;

use crate::models::blocks::{Rotary, SelfAttention};
use crate::models::net::Net;

pub fn seed_oss(net: &mut Net) -> Result<()> {
    let attention = SelfAttention::with(Rotary::HALVES);
    let x = net.embed()?;
    let x = net.layers(x, |net, x| {
        let x = net.residual(x, "attn_norm", |net, h| net.attention(h, attention))?;
        net.residual(x, "post_attention_norm", |net, h| {
            net.gated_feed_forward(h, Unary::Silu)
        })
    })?;
    net.finish_normed(x)
}
