//! Kimi Linear (Kimi Team, 2025): delta attention with a decay for each channel in most layers, and
//! MLA without RoPE in the others. Ling 3 has RoPE and a gate there, and clamps its experts.

use kiln_base::Result;
use kiln_ir::Pairs;

use crate::models::blocks::{Clamp, LatentAttention, MoeConfig};
use crate::models::net::Net;

pub fn kimi_linear(net: &mut Net) -> Result<()> {
    net.source.skip_keys("rope.");
    let attention = LatentAttention {
        pairs: None,
        ..LatentAttention::DEEPSEEK
    };
    net.pre_norm_decoder(MoeConfig::SIGMOID, |net, h| {
        net.delta_or_latent_attention(h, attention)
    })
}

pub fn bailing_moe3(net: &mut Net) -> Result<()> {
    // The multimodal model's M-RoPE is NeoX-style.
    let sections: Option<Vec<usize>> = net.source.get("rope.dimension_sections")?;
    let attention = LatentAttention {
        pairs: Some(sections.map_or(Pairs::Adjacent, |_| Pairs::Halves)),
        ..LatentAttention::DEEPSEEK
    };
    let moe = MoeConfig {
        clamp: Some(Clamp::AfterActivation),
        ..MoeConfig::UNNORMALIZED_SIGMOID
    };
    net.pre_norm_decoder(moe, |net, h| net.delta_or_latent_attention(h, attention))
}
