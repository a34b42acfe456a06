//! Falcon-H1 (Zuo et al., 2025): attention and Mamba 2 side by side in each layer. Files have the
//! model's many multipliers folded into the weights.

use kiln_base::Result;
use kiln_ir::{NormKind, Normalize, Unary};

use crate::models::blocks::{Rotary, SelfAttention};
use crate::models::net::Net;

pub fn falcon_h1(net: &mut Net) -> Result<()> {
    let x = net.embed()?;
    let x = net.layers(x, |net, x| {
        let h = net.rms_norm(x, "attn_norm")?;
        let attended = net.attention(h, SelfAttention::with(Rotary::HALVES))?;
        let x = net.add(x, attended)?;
        let scanned = net.mamba(h)?;
        let x = net.add(x, scanned)?;

        // The name of this gain lacks the usual suffix.
        let gain = Some(net.param("ffn_norm")?);
        let h = net.graph.norm(
            x,
            Normalize {
                gain,
                ..net.plain_norm(NormKind::Rms)?
            },
        )?;
        let h = net.gated_feed_forward(h, Unary::Silu)?;
        net.add(x, h)
    })?;
    net.finish_normed(x)
}
