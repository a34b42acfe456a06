//! GPT-2 (Radford et al., 2019); StarCoder (Li et al., 2023), which adds multi-query attention; and
//! StarCoder2 (Lozhkov et al., 2024), which replaces learned positions with RoPE and a sliding
//! window.

use kiln_base::Result;
use kiln_ir::{Input, Unary, Value};

use crate::models::blocks::{Rotary, SelfAttention};
use crate::models::net::Net;

/// Every published StarCoder2 has this sliding window, which GGUF files do not record.
const STARCODER2_WINDOW: usize = 4096;

pub fn gpt2(net: &mut Net) -> Result<()> {
    let x = net.embed()?;
    let x = net.add_embedding(x, "position_embd", Input::Positions)?;
    decoder(net, x, Unary::Gelu, |_| Ok(SelfAttention::default()))
}

pub fn starcoder2(net: &mut Net) -> Result<()> {
    let x = net.embed()?;
    decoder(net, x, Unary::Gelu, |net| {
        Ok(SelfAttention {
            window: net.window(STARCODER2_WINDOW, 0)?,
            ..SelfAttention::with(Rotary::HALVES)
        })
    })
}

pub fn decoder(
    net: &mut Net,
    x: Value,
    activation: Unary,
    attention: fn(&Net) -> Result<SelfAttention>,
) -> Result<()> {
    let x = net.layers(x, |net, x| {
        let h = net.layer_norm(x, "attn_norm")?;
        let h = net.attention(h, attention(net)?)?;
        let x = net.add(x, h)?;

        let h = net.layer_norm(x, "ffn_norm")?;
        let h = net.feed_forward(h, activation)?;
        net.add(x, h)
    })?;
    let x = net.layer_norm(x, "output_norm")?;
    net.finish(x)
}
