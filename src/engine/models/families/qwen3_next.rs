//! Qwen3-Next and Qwen 3.5 (Qwen Team): Gated DeltaNet in most layers, and gated
//! attention in the rest.

use kiln_base::Result;
use kiln_ir::Unary;

use crate::models::blocks::{HeadOrder, MoeConfig, Rotary, SelfAttention};
use crate::models::net::Net;

pub fn qwen3_next(net: &mut Net) -> Result<()> {
    decoder(net, HeadOrder::Grouped)
}

/// Qwen 3.5 has the same architecture, but its files store the value heads in another order.
pub fn qwen35(net: &mut Net) -> Result<()> {
    decoder(net, HeadOrder::Cyclic)
}

fn decoder(net: &mut Net, order: HeadOrder) -> Result<()> {
    let order = match net.source.get("ssm.v_head_reordered")? {
        Some(true) => HeadOrder::Cyclic,
        Some(false) => HeadOrder::Grouped,
        None => order,
    };
    let attention = SelfAttention {
        gated: true,
        ..SelfAttention::with_qk_norm(Rotary::INTERLEAVED_AXES)
    };
    net.decoder_with_draft_head(|net, x| {
        let x = net.residual(x, "attn_norm", |net, h| match net.has("ssm_conv1d") {
            true => net.gated_delta_net(h, order, Unary::Silu),
            false => net.attention(h, attention),
        })?;
        net.residual(x, "post_attention_norm", |net, h| {
            net.dense_or_experts(h, MoeConfig::SOFTMAX)
        })
    })
}
