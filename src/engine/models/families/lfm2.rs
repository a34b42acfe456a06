//! LFM2 (Liquid AI, 2025), dense or MoE: short gated convolutions, with attention in a few layers.
//! LFM3 adds a gate on each head, a sliding window in some of those layers, and norms after the
//! blocks.

use kiln_base::Result;
use kiln_ir::{Unary, Value};

use crate::models::blocks::{MoeConfig, Rotary, SelfAttention};
use crate::models::net::Net;

pub fn lfm2(net: &mut Net) -> Result<()> {
    let x = layers(net, SelfAttention::with_qk_norm(Rotary::HALVES))?;
    // Despite its name, this is the last norm.
    let x = net.rms_norm(x, "token_embd_norm")?;
    net.finish(x)
}

pub fn lfm3(net: &mut Net) -> Result<()> {
    let attention = SelfAttention {
        output_gate: Some(Unary::Sigmoid),
        ..SelfAttention::with_qk_norm(Rotary::SCALED_IF_GLOBAL)
    };
    let x = layers(net, attention)?;
    net.finish_normed(x)
}

fn layers(net: &mut Net, attention: SelfAttention) -> Result<Value> {
    let post_norm = |net: &mut Net, h, name| match net.has(name) {
        true => net.rms_norm(h, name),
        false => Ok(h),
    };
    let x = net.embed()?;
    net.layers(x, |net, x| {
        let window = net.window(0, 0)?;
        let x = net.residual(x, "attn_norm", |net, h| {
            let h = match net.has("shortconv.conv") {
                true => gated_conv(net, h)?,
                false => net.attention(
                    h,
                    SelfAttention {
                        window,
                        ..attention
                    },
                )?,
            };
            post_norm(net, h, "post_attention_norm")
        })?;
        net.residual(x, "ffn_norm", |net, h| {
            let h = net.dense_or_experts(h, MoeConfig::SIGMOID)?;
            post_norm(net, h, "post_ffw_norm")
        })
    })
}

fn gated_conv(net: &mut Net, x: Value) -> Result<Value> {
    let parts = net.split("shortconv.in_proj", [net.width(x); 3], 1)?;
    let [before, after, h] = parts.map(|part| net.linear(x, part));
    let h = net.map(before? * h?)?;
    let h = net.causal_conv(h, "shortconv.conv")?;
    let h = net.map(after? * h)?;
    net.linear(h, "shortconv.out_proj")
}
