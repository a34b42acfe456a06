//! Muse Glimmer (Meta): norms before and after each block, and a gate on attention's output. Three
//! layers in four have a sliding window, and only those use RoPE.

use kiln_base::Result;
use kiln_ir::{NormKind, Normalize, Unary, Window};

use crate::models::blocks::{Rotary, SelfAttention};
use crate::models::net::Net;

/// The epsilon of the norms after the blocks, which files do not record.
const POST_NORM_EPS: f32 = 1e-8;

pub fn muse_glimmer(net: &mut Net) -> Result<()> {
    let post_norm = Normalize {
        eps: POST_NORM_EPS,
        ..net.plain_norm(NormKind::Rms)?
    };
    let x = net.embed()?;
    let x = net.unweighted_norm(x)?;
    let x = net.layers(x, |net, x| {
        let window = net.window(0, 4)?;
        let attention = SelfAttention {
            rotary: (window != Window::All).then_some(Rotary::ADJACENT),
            window,
            output_gate: Some(Unary::Sigmoid),
            ..SelfAttention::with_qk_norm(Rotary::ADJACENT)
        };
        let x = net.residual(x, "attn_norm", |net, h| {
            let h = net.attention(h, attention)?;
            net.norm(h, "post_attention_norm", post_norm)
        })?;
        net.residual(x, "ffn_norm", |net, h| {
            let h = net.gated_feed_forward(h, Unary::Silu)?;
            net.norm(h, "post_ffw_norm", post_norm)
        })
    })?;
    let x = net.rms_norm(x, "output_norm")?;
    net.finish_scaled(x, net.source.number("logit_scale")?.unwrap_or(1.0))
}
