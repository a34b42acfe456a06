//! DeepSeek V2 and V3 (DeepSeek-AI, 2024): multi-head latent attention (MLA), and an MoE with both
//! routed and shared experts. Mistral 4 adds an attention temperature.

use kiln_base::Result;
use kiln_ir::Gating;

use crate::models::blocks::{LatentAttention, MoeConfig};
use crate::models::net::Net;

/// The strength of Mistral 4's temperature, which the converter leaves out.
const MISTRAL_TEMPERATURE: f32 = 0.1;

pub fn deepseek2(net: &mut Net) -> Result<()> {
    net.decoder_with_draft_head(|net, x| {
        net.pre_norm_layer(x, moe(net)?, |net, h| {
            net.latent_attention(h, LatentAttention::DEEPSEEK)
        })
    })
}

pub fn mistral4(net: &mut Net) -> Result<()> {
    (net.source).assume("attention.temperature_scale", MISTRAL_TEMPERATURE);
    deepseek2(net)
}

/// The routing to assume for older files, whose metadata does not describe it.
fn moe(net: &Net) -> Result<MoeConfig> {
    let source = &net.source;
    Ok(MoeConfig {
        // V3 introduced both sigmoid gating and the bias, so the bias identifies it.
        gating: match source.has("exp_probs_b.bias") {
            true => Gating::Sigmoid,
            false => Gating::Softmax,
        },
        normalize: false,
        // These are the expert groups of the published full-size V2 and V3.
        groups: match (source.layers()?, source.count_or("expert_count", 0)?) {
            (60, 160) => [8, 3],
            (61, 256) => [8, 4],
            _ => [1, 1],
        },
        ..MoeConfig::SOFTMAX
    })
}
