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
    let x = net.embed()?;
    let x = net.layers(x, |net, x| {
        let h = net.rms_norm(x, "attn_norm")?;
        let h = match net.has("ssm_conv1d") {
            true => net.gated_delta_net(h, order, Unary::Silu)?,
            false => net.attention(h, attention)?,
        };
        let x = net.add(x, h)?;

        let h = net.rms_norm(x, "post_attention_norm")?;
        let h = net.dense_or_experts(h, MoeConfig::SOFTMAX)?;
        net.add(x, h)
    })?;
    let x = net.rms_norm(x, "output_norm")?;
    net.finish(x)
}
