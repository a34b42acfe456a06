//! Phi-1.5 and Phi-2 (Li et al., 2023), whose attention and feed-forward blocks run in parallel
//! after one norm.

use kiln_base::Result;
use kiln_ir::Unary;

use crate::models::blocks::{Rotary, SelfAttention};
use crate::models::net::Net;

pub fn phi2(net: &mut Net) -> Result<()> {
    let x = net.embed()?;
    let x = net.layers(x, |net, x| {
        let h = net.layer_norm(x, "attn_norm")?;
        let attended = net.attention(h, SelfAttention::with(Rotary::HALVES))?;
        let x = net.add(x, attended)?;
        let ffn_out = net.feed_forward(h, Unary::Gelu)?;
        net.add(x, ffn_out)
    })?;
    let x = net.layer_norm(x, "output_norm")?;
    net.finish(x)
}
