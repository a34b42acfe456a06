//! Qwen 2 (Yang et al., 2024) and Qwen 3 (Yang et al., 2025), dense or with experts.

use kiln_base::Result;
use kiln_ir::NormKind;

use crate::models::blocks::{Mixture, QkNorm, Rotary, SelfAttention};
use crate::models::net::Net;

pub fn qwen2(net: &mut Net) -> Result<()> {
    let mixture = Mixture {
        normalize: false,
        ..Mixture::SOFTMAX
    };
    decoder(net, QkNorm::None, mixture)
}

pub fn qwen3(net: &mut Net) -> Result<()> {
    decoder(net, QkNorm::Heads(NormKind::Rms), Mixture::SOFTMAX)
}

fn decoder(net: &mut Net, qk_norm: QkNorm, mixture: Mixture) -> Result<()> {
    let attention = SelfAttention {
        qk_norm,
        ..SelfAttention::with(Rotary::HALVES)
    };
    let x = net.embed()?;
    let x = net.layers(x, |net, x| {
        let h = net.rms_norm(x, "attn_norm")?;
        let h = net.attention(h, attention)?;
        let x = net.add(x, h)?;

        let h = net.rms_norm(x, "ffn_norm")?;
        let h = net.dense_or_experts(h, mixture)?;
        net.add(x, h)
    })?;
    let x = net.rms_norm(x, "output_norm")?;
    net.finish(x)
}
