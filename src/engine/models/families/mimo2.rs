//! MiMo-V2 (Xiaomi, 2025): a short sliding window with sinks in most layers, and scaled values.

use kiln_base::Result;

use crate::models::blocks::{MoeConfig, Rotary, SelfAttention};
use crate::models::net::Net;

pub fn mimo2(net: &mut Net) -> Result<()> {
    let value_scale = net.source.number("attention.value_scale")?.unwrap_or(1.0);
    net.pre_norm_decoder(MoeConfig::SIGMOID, |net, h| {
        let attention = SelfAttention {
            window: net.window(0, 0)?,
            ..SelfAttention::with(Rotary::HALVES)
        };
        // The output projection has no bias, so the scale can follow it.
        let h = net.attention(h, attention)?;
        net.map(h * value_scale)
    })
}
