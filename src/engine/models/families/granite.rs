//! Granite 3 and 4 (IBM, 2024 and 2025): Llama's layers with four multipliers. Some are MoE models,
//! and the hybrids have Mamba 2 in place of attention in most layers.

use kiln_base::Result;
use kiln_ir::Value;

use crate::models::blocks::{MoeConfig, Rotary, SelfAttention};
use crate::models::net::Net;

pub fn granite(net: &mut Net) -> Result<()> {
    let scale = |key| net.source.number(key).map(|scale| scale.unwrap_or(1.0));
    let (embedding, residual) = (scale("embedding_scale")?, scale("residual_scale")?);
    let logit_divisor = scale("logit_scale")?;
    let add = |net: &mut Net, x: Value, h: Value| {
        let h = net.map(h * residual)?;
        net.add(x, h)
    };
    // Despite its name, this key says whether the model uses RoPE at all.
    let has_rope = net.source.get("rope.scaling.finetuned")?.unwrap_or(true);
    if !has_rope {
        net.source.skip_keys("rope.");
    }
    let attention = SelfAttention {
        rotary: has_rope.then_some(Rotary::ADJACENT),
        ..SelfAttention::default()
    };

    let x = net.embed()?;
    let x = net.map(x * embedding)?;
    let x = net.layers(x, |net, x| {
        let h = net.rms_norm(x, "attn_norm")?;
        let h = match net.has("ssm_in") {
            true => net.mamba(h)?,
            false => net.attention(h, attention)?,
        };
        let x = add(net, x, h)?;

        let h = net.rms_norm(x, "ffn_norm")?;
        let h = net.dense_or_experts(h, MoeConfig::SOFTMAX)?;
        add(net, x, h)
    })?;
    let x = net.rms_norm(x, "output_norm")?;
    net.finish_scaled(x, logit_divisor.recip())
}
