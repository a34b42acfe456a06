//! Falcon (Almazrouei et al., 2023), whose attention and feed-forward blocks run in parallel. From
//! 40B on, each has a norm of its own.

use kiln_base::Result;
use kiln_ir::Unary;

use crate::models::blocks::{Rotary, SelfAttention};
use crate::models::net::Net;

pub fn falcon(net: &mut Net) -> Result<()> {
    let x = net.embed()?;
    let x = net.layers(x, |net, x| {
        let h = net.layer_norm(x, "attn_norm")?;
        let attention_input = match net.has("attn_norm_2") {
            true => net.layer_norm(x, "attn_norm_2")?,
            false => h,
        };
        let attended = net.attention(attention_input, SelfAttention::with(Rotary::HALVES))?;
        let x = net.add(x, attended)?;
        let ffn_out = net.feed_forward(h, Unary::GeluErf)?;
        net.add(x, ffn_out)
    })?;
    let x = net.layer_norm(x, "output_norm")?;
    net.finish(x)
}
