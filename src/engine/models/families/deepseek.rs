//! DeepSeek V2 and V3 (DeepSeek-AI, 2024): multi-head latent attention (MLA), and an MoE with both
//! routed and shared experts.

use kiln_base::Result;
use kiln_ir::Gating;

use crate::models::blocks::MoeConfig;
use crate::models::net::Net;

pub fn deepseek2(net: &mut Net) -> Result<()> {
    let x = net.embed()?;
    let x = net.layers(x, |net, x| {
        let h = net.rms_norm(x, "attn_norm")?;
        let h = net.latent_attention(h)?;
        let x = net.add(x, h)?;

        let h = net.rms_norm(x, "ffn_norm")?;
        let h = net.dense_or_experts(h, moe(net)?)?;
        net.add(x, h)
    })?;
    let x = net.rms_norm(x, "output_norm")?;
    net.finish(x)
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
