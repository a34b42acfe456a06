//! Command R and its successors (Cohere, 2024), whose attention and feed-forward blocks run in
//! parallel.

use kiln_base::Result;
use kiln_ir::{NormKind, Window};

use crate::models::blocks::{MoeConfig, QkNorm, Rotary, SelfAttention};
use crate::models::net::Net;

/// Command R+ adds a QK norm, with gains for each head.
pub fn command_r(net: &mut Net) -> Result<()> {
    decoder(net, NormKind::Layer, |net| {
        Ok(SelfAttention {
            qk_norm: net.if_qk_norm(QkNorm::Heads(NormKind::Layer)),
            ..SelfAttention::with(Rotary::ADJACENT)
        })
    })
}

/// Three layers in four have a sliding window, and only those use RoPE.
pub fn cohere2(net: &mut Net) -> Result<()> {
    decoder(net, NormKind::Layer, |net| {
        Ok(windowed(net.window(4096, 4)?, false))
    })
}

/// The dense layers at its start use RoPE too.
pub fn cohere2_moe(net: &mut Net) -> Result<()> {
    let norm = match net.source.number("attention.layer_norm_rms_epsilon")? {
        Some(_) => NormKind::Rms,
        None => NormKind::Layer,
    };
    decoder(net, norm, |net| {
        let is_dense = net.layer() < net.source.count_or("leading_dense_block_count", 0)?;
        Ok(windowed(net.window_after_global(4096, 4)?, is_dense))
    })
}

fn windowed(window: Window, always_rotates: bool) -> SelfAttention {
    SelfAttention {
        rotary: (always_rotates || window != Window::All).then_some(Rotary::ADJACENT),
        window,
        ..SelfAttention::default()
    }
}

fn decoder(
    net: &mut Net,
    norm: NormKind,
    attention: fn(&Net) -> Result<SelfAttention>,
) -> Result<()> {
    let (x, norm) = (net.embed()?, net.plain_norm(norm)?);
    let x = net.layers(x, |net, x| {
        let h = net.norm(x, "attn_norm", norm)?;
        let attended = net.attention(h, attention(net)?)?;
        let x = net.add(x, attended)?;
        let mut ffn_out = net.dense_or_experts(h, MoeConfig::UNNORMALIZED_SIGMOID)?;
        if net.has("ffn_down_shexp") {
            // The shared expert is averaged with the routed ones.
            ffn_out = net.map(ffn_out * 0.5)?;
        }
        net.add(x, ffn_out)
    })?;
    let x = net.norm(x, "output_norm", norm)?;
    net.finish_scaled(x, net.source.number("logit_scale")?.unwrap_or(1.0))
}
