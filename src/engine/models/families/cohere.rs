//! Command R and its successors (Cohere, 2024), whose attention and feed-forward blocks run in
//! parallel.

use kiln_base::Result;
use kiln_ir::{NormKind, Unary, Window};

use crate::models::blocks::{QkNorm, Rotary, SelfAttention};
use crate::models::net::Net;

/// Command R+ adds a QK norm, with gains for each head.
pub fn command_r(net: &mut Net) -> Result<()> {
    decoder(net, |net| {
        let mut attention = SelfAttention::with(Rotary::ADJACENT);
        if net.has("attn_q_norm") {
            attention.qk_norm = QkNorm::Heads(NormKind::Layer);
        }
        Ok(attention)
    })
}

/// Three layers in four have a sliding window, and only those use RoPE.
pub fn cohere2(net: &mut Net) -> Result<()> {
    decoder(net, |net| {
        let window = net.window(4096, 4)?;
        Ok(SelfAttention {
            rotary: (window != Window::All).then_some(Rotary::ADJACENT),
            window,
            ..SelfAttention::default()
        })
    })
}

fn decoder(net: &mut Net, attention: fn(&Net) -> Result<SelfAttention>) -> Result<()> {
    let x = net.embed()?;
    let x = net.layers(x, |net, x| {
        let h = net.layer_norm(x, "attn_norm")?;
        let attended = net.attention(h, attention(net)?)?;
        let x = net.add(x, attended)?;
        let ffn_out = net.gated_feed_forward(h, Unary::Silu)?;
        net.add(x, ffn_out)
    })?;
    let x = net.layer_norm(x, "output_norm")?;
    net.finish_scaled(x, net.source.number("logit_scale")?.unwrap_or(1.0))
}
