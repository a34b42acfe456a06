//! DBRX (Databricks, 2024): a fine-grained MoE with layer norms, and clamped queries, keys and
//! values.

use kiln_base::Result;

use crate::models::blocks::{MoeConfig, Rotary, SelfAttention};
use crate::models::net::Net;

pub fn dbrx(net: &mut Net) -> Result<()> {
    let x = net.embed()?;
    let x = net.layers(x, |net, x| {
        let h = net.layer_norm(x, "attn_norm")?;
        let h = net.attention(h, SelfAttention::with(Rotary::HALVES))?;
        let x = net.add(x, h)?;

        let h = net.layer_norm(x, "attn_output_norm")?;
        let h = net.dense_or_experts(h, MoeConfig::SOFTMAX)?;
        net.add(x, h)
    })?;
    let x = net.layer_norm(x, "output_norm")?;
    net.finish(x)
}
