//! GPT-NeoX (Black et al., 2022) and Pythia. Most have a parallel residual: the feed-forward block
//! reads the layer's input, and not the result of attention.

use kiln_base::Result;
use kiln_ir::Unary;

use crate::models::blocks::{Rotary, SelfAttention};
use crate::models::net::Net;

pub fn gpt_neox(net: &mut Net) -> Result<()> {
    let is_parallel = net.source.get("use_parallel_residual")?.unwrap_or(true);
    let x = net.embed()?;
    let x = net.layers(x, |net, input| {
        let h = net.layer_norm(input, "attn_norm")?;
        let h = net.attention(h, SelfAttention::with(Rotary::HALVES))?;
        let x = net.add(input, h)?;

        let h = net.layer_norm(if is_parallel { input } else { x }, "ffn_norm")?;
        let h = net.feed_forward(h, Unary::GeluErf)?;
        net.add(x, h)
    })?;
    let x = net.layer_norm(x, "output_norm")?;
    net.finish(x)
}
