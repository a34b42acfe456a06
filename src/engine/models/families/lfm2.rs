//! LFM2 (Liquid AI, 2025): short gated convolutions, with attention in a few layers.

use kiln_base::Result;
use kiln_ir::{NormKind, Unary, Value};

use crate::models::blocks::{QkNorm, Rotary, SelfAttention};
use crate::models::net::Net;

pub fn lfm2(net: &mut Net) -> Result<()> {
    let x = net.embed()?;
    let x = net.layers(x, |net, x| {
        let attention = SelfAttention {
            window: net.window(0, 0)?,
            qk_norm: QkNorm::Heads(NormKind::Rms),
            ..SelfAttention::with(Rotary::HALVES)
        };
        let h = net.rms_norm(x, "attn_norm")?;
        let h = match net.has("shortconv.conv") {
            true => gated_conv(net, h)?,
            false => net.attention(h, attention)?,
        };
        let x = net.add(x, h)?;

        let h = net.rms_norm(x, "ffn_norm")?;
        let h = net.gated_feed_forward(h, Unary::Silu)?;
        net.add(x, h)
    })?;
    // Despite its name, this is the last norm.
    let x = net.rms_norm(x, "token_embd_norm")?;
    net.finish(x)
}

fn gated_conv(net: &mut Net, x: Value) -> Result<Value> {
    let parts = net.split("shortconv.in_proj", [net.width(x); 3], 1)?;
    let [before, after, h] = parts.map(|part| net.linear(x, part));
    let h = net.map(before? * h?)?;
    let h = net.causal_conv(h, "shortconv.conv")?;
    let h = net.map(after? * h)?;
    net.linear(h, "shortconv.out_proj")
}
