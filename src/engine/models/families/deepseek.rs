//! DeepSeek V2 and V3 (DeepSeek-AI, 2024): latent attention, and routed experts beside shared ones.

use kiln_base::Result;
use kiln_ir::Gating;

use crate::models::blocks::Mixture;
use crate::models::net::Net;

pub fn deepseek2(net: &mut Net) -> Result<()> {
    let x = net.embed()?;
    let x = net.layers(x, |net, x| {
        let h = net.rms_norm(x, "attn_norm")?;
        let h = net.latent_attention(h)?;
        let x = net.add(x, h)?;

        let h = net.rms_norm(x, "ffn_norm")?;
        let h = net.dense_or_experts(h, mixture(net)?)?;
        net.add(x, h)
    })?;
    let x = net.rms_norm(x, "output_norm")?;
    net.finish(x)
}

/// What older files leave unsaid.
fn mixture(net: &Net) -> Result<Mixture> {
    let source = &net.source;
    Ok(Mixture {
        // V3 brought the sigmoid and the bias together.
        gating: match source.has("exp_probs_b.bias") {
            true => Gating::Sigmoid,
            false => Gating::Softmax,
        },
        normalize: false,
        // As the full-size V2 and V3 were published.
        groups: match (source.layers()?, source.count_or("expert_count", 0)?) {
            (60, 160) => [8, 3],
            (61, 256) => [8, 4],
            _ => [1, 1],
        },
        ..Mixture::SOFTMAX
    })
}
