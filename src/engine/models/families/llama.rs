//! Llama 1 to 3 (Touvron et al., 2023), and the models that share its layers: Mistral, Mixtral,
//! Ministral 3, Yi, SmolLM, ERNIE 4.5 and Phi-3.

use kiln_base::Result;

use crate::models::blocks::{MoeConfig, Rotary, SelfAttention};
use crate::models::net::Net;

pub fn llama(net: &mut Net) -> Result<()> {
    decoder(net, Rotary::ADJACENT, 0)
}

/// Every fourth layer has no positional encoding (NoPE).
pub fn smollm3(net: &mut Net) -> Result<()> {
    decoder(net, Rotary::ADJACENT, 4)
}

pub fn phi3(net: &mut Net) -> Result<()> {
    decoder(net, Rotary::HALVES, 0)
}

fn decoder(net: &mut Net, rotary: Rotary, nope_period: usize) -> Result<()> {
    let x = net.embed()?;
    let x = net.layers(x, |net, x| {
        let has_rope = net.source.pattern("attention.rope_pattern", nope_period)?;
        let attention = SelfAttention {
            rotary: has_rope.then_some(rotary),
            window: net.window(0, 0)?,
            temperature: net.temperature()?,
            ..SelfAttention::default()
        };
        let h = net.rms_norm(x, "attn_norm")?;
        let h = net.attention(h, attention)?;
        let x = net.add(x, h)?;

        let h = net.rms_norm(x, "ffn_norm")?;
        let h = net.dense_or_experts(h, MoeConfig::SOFTMAX)?;
        net.add(x, h)
    })?;
    let x = net.rms_norm(x, "output_norm")?;
    net.finish(x)
}
