//! Gemma 1 to 3 (Gemma Team, 2024 and 2025), and EmbeddingGemma, which is Gemma 3 with
//! bidirectional attention. Files have the 1 already added to each norm's gain.

use kiln_base::Result;
use kiln_ir::{NormKind, Unary, Value};

use crate::models::blocks::{QkNorm, Rotary, SelfAttention};
use crate::models::net::Net;

/// From Gemma 3 on, sliding-window layers have a RoPE base of their own and are never scaled.
pub const TWO_BASES: Rotary = Rotary {
    base: 1e6,
    local_base: Some(1e4),
    scales_local: false,
    ..Rotary::HALVES
};

pub fn gemma(net: &mut Net) -> Result<()> {
    let x = embed(net)?;
    let x = net.layers(x, |net, x| {
        let h = net.rms_norm(x, "attn_norm")?;
        let h = net.attention(h, SelfAttention::with(Rotary::HALVES))?;
        let x = net.add(x, h)?;

        let h = net.rms_norm(x, "ffn_norm")?;
        let h = net.gated_feed_forward(h, Unary::Gelu)?;
        net.add(x, h)
    })?;
    let x = net.rms_norm(x, "output_norm")?;
    net.finish(x)
}

pub fn gemma2(net: &mut Net) -> Result<()> {
    net.source.assume("attn_logit_softcapping", 50.0);
    net.source.assume("final_logit_softcapping", 30.0);
    with_post_norms(net, |net| {
        Ok(SelfAttention {
            window: net.window(4096, 2)?,
            ..SelfAttention::with(Rotary::HALVES)
        })
    })
}

pub fn gemma3(net: &mut Net) -> Result<()> {
    net.source.assume("attention.layer_norm_rms_epsilon", 1e-6);
    with_post_norms(net, |net| {
        Ok(SelfAttention {
            window: net.window(0, 6)?,
            qk_norm: QkNorm::Heads(NormKind::Rms),
            spans: true,
            ..SelfAttention::with(TWO_BASES)
        })
    })
}

pub fn embed(net: &mut Net) -> Result<Value> {
    net.embed_scaled()
}

fn with_post_norms(net: &mut Net, attention: fn(&Net) -> Result<SelfAttention>) -> Result<()> {
    let x = embed(net)?;
    // The 27B models scale attention scores by `1 / sqrt(width / heads)`, although their head size
    // is not `width / heads`. No key says so.
    let scale = match (net.source.layers()?, net.width(x)) {
        (46, width @ 4608) | (62, width @ 5376) => {
            let heads = net.source.count("attention.head_count")?;
            Some((heads as f32 / width as f32).sqrt())
        }
        _ => None,
    };
    let x = net.layers(x, |net, x| {
        let attention = attention(net)?;
        let h = net.rms_norm(x, "attn_norm")?;
        let h = net.attention(h, SelfAttention { scale, ..attention })?;
        let h = net.rms_norm(h, "post_attention_norm")?;
        let x = net.add(x, h)?;

        let h = net.rms_norm(x, "ffn_norm")?;
        let h = net.gated_feed_forward(h, Unary::Gelu)?;
        let h = net.rms_norm(h, "post_ffw_norm")?;
        net.add(x, h)
    })?;
    let x = net.rms_norm(x, "output_norm")?;
    net.finish(x)
}
