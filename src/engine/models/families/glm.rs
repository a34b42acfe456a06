//! GLM-4 (Team GLM, 2024), and the MoE models from GLM-4.5 on.

use kiln_base::Result;
use kiln_ir::{Gating, NormKind, Unary};

use crate::models::blocks::{MoeConfig, QkNorm, Rotary, SelfAttention};
use crate::models::net::Net;

pub fn glm4(net: &mut Net) -> Result<()> {
    // Conversion permutes the heads of the multimodal models, which then need NeoX-style RoPE.
    let sections: Option<Vec<usize>> = net.source.get("rope.dimension_sections")?;
    let rotary = sections.map_or(Rotary::ADJACENT, |_| Rotary::HALVES);
    net.decoder_with_draft_head(|net, x| {
        let h = net.rms_norm(x, "attn_norm")?;
        let h = net.attention(h, SelfAttention::with(rotary))?;
        let h = net.rms_norm(h, "post_attention_norm")?;
        let x = net.add(x, h)?;

        let h = net.rms_norm(x, "ffn_norm")?;
        let h = net.gated_feed_forward(h, Unary::Silu)?;
        let h = net.rms_norm(h, "post_ffw_norm")?;
        net.add(x, h)
    })
}

pub fn glm4_moe(net: &mut Net) -> Result<()> {
    let moe = MoeConfig {
        gating: Gating::Sigmoid,
        normalize: false,
        ..MoeConfig::SOFTMAX
    };
    net.decoder_with_draft_head(|net, x| {
        let mut attention = SelfAttention::with(Rotary::HALVES);
        if net.has("attn_q_norm") {
            attention.qk_norm = QkNorm::Heads(NormKind::Rms);
        }
        let h = net.rms_norm(x, "attn_norm")?;
        let h = net.attention(h, attention)?;
        let x = net.add(x, h)?;

        let h = net.rms_norm(x, "post_attention_norm")?;
        let h = net.dense_or_experts(h, moe)?;
        net.add(x, h)
    })
}
