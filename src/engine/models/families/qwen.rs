//! Qwen 2 (Yang et al., 2024) and Qwen 3 (Yang et al., 2025), dense or MoE, and the text side of
//! their vision models.

use kiln_base::Result;
use kiln_ir::NormKind;

use crate::models::blocks::{MoeConfig, QkNorm, Rotary, SelfAttention};
use crate::models::net::Net;

const QK_NORM: QkNorm = QkNorm::Heads(NormKind::Rms);

pub fn qwen2(net: &mut Net) -> Result<()> {
    let moe = MoeConfig {
        normalize: false,
        ..MoeConfig::SOFTMAX
    };
    decoder(net, Rotary::HALVES, QkNorm::None, moe)
}

pub fn qwen3(net: &mut Net) -> Result<()> {
    decoder(net, Rotary::HALVES, QK_NORM, MoeConfig::SOFTMAX)
}

pub fn qwen3_vl(net: &mut Net) -> Result<()> {
    decoder(net, Rotary::INTERLEAVED_AXES, QK_NORM, MoeConfig::SOFTMAX)
}

fn decoder(net: &mut Net, rotary: Rotary, qk_norm: QkNorm, moe: MoeConfig) -> Result<()> {
    let attention = SelfAttention {
        qk_norm,
        ..SelfAttention::with(rotary)
    };
    let x = net.embed()?;
    let x = net.layers(x, |net, x| {
        let h = net.rms_norm(x, "attn_norm")?;
        let h = net.attention(h, attention)?;
        let x = net.add(x, h)?;

        let h = net.rms_norm(x, "ffn_norm")?;
        let h = net.dense_or_experts(h, moe)?;
        let x = net.add(x, h)?;
        net.add_deepstack(x)
    })?;
    let x = net.rms_norm(x, "output_norm")?;
    net.finish(x)
}
