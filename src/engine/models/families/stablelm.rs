//! Stable LM (Stability AI, 2024): layer norms, with SwiGLU. The 12B model has a QK norm with gains
//! for each head, and runs its two blocks in parallel after one norm.

use kiln_base::Result;
use kiln_ir::{NormKind, Unary};

use crate::models::blocks::{QkNorm, Rotary, SelfAttention};
use crate::models::net::Net;

pub fn stablelm(net: &mut Net) -> Result<()> {
    // The converter writes true if the checkpoint does not say, so the tensors decide.
    net.source.skip_keys("use_parallel_residual");
    let x = net.embed()?;
    let x = net.layers(x, |net, x| {
        let attention = SelfAttention {
            qk_norm: net.if_qk_norm(QkNorm::Heads(NormKind::Layer)),
            ..SelfAttention::with(Rotary::HALVES)
        };
        let mut h = net.layer_norm(x, "attn_norm")?;
        let attended = net.attention(h, attention)?;
        let x = net.add(x, attended)?;
        if net.has("ffn_norm") {
            h = net.layer_norm(x, "ffn_norm")?;
        }
        let h = net.gated_feed_forward(h, Unary::Silu)?;
        net.add(x, h)
    })?;
    let x = net.layer_norm(x, "output_norm")?;
    net.finish(x)
}
