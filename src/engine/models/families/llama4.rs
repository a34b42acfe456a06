//! Llama 4 (Meta, 2025). Three layers in four use chunked attention with RoPE. The fourth attends
//! globally with no positional encoding (NoPE), and scales its queries by a factor that grows with
//! the position.

use kiln_base::Result;
use kiln_ir::{Gating, Window};

use crate::models::blocks::{MoeConfig, QkNorm, Rotary, SelfAttention, Temperature};
use crate::models::net::Net;

/// The published size of an attention chunk and period of the temperature, which GGUF files do not
/// record.
const CHUNK: usize = 8192;
/// Maverick has this many experts, and no QK norm. Only Ollama's files have a key for the latter.
const MAVERICK_EXPERTS: usize = 128;

const MOE: MoeConfig = MoeConfig {
    gating: Gating::Sigmoid,
    normalize: false,
    weight_before_ffn: true,
    ..MoeConfig::SOFTMAX
};

pub fn llama4(net: &mut Net) -> Result<()> {
    let x = net.embed()?;
    let x = net.layers(x, |net, x| {
        let h = net.rms_norm(x, "attn_norm")?;
        let h = net.attention(h, attention(net)?)?;
        let x = net.add(x, h)?;

        let h = net.rms_norm(x, "ffn_norm")?;
        let h = net.dense_or_experts(h, MOE)?;
        net.add(x, h)
    })?;
    let x = net.rms_norm(x, "output_norm")?;
    net.finish(x)
}

fn attention(net: &Net) -> Result<SelfAttention> {
    let source = &net.source;
    let chunk = source.count_or("attention.chunk_size", CHUNK)?;
    let chunk = source.count_or("attention.sliding_window", chunk)?;
    let is_maverick = source.count_or("expert_count", 0)? == MAVERICK_EXPERTS;
    let has_norm = source.get("use_qk_norm")?.unwrap_or(!is_maverick);
    let temperature = Temperature {
        strength: source.get("attention.temperature_scale")?.unwrap_or(0.1),
        period: (source.optional_count("attention.temperature_length")?).unwrap_or(CHUNK),
        offset: 1.0,
    };

    let mut attention = SelfAttention::default();
    if source.pattern("attention.rope_pattern", if chunk > 0 { 4 } else { 0 })? {
        attention.rotary = Some(Rotary::ADJACENT);
        if chunk > 0 {
            attention.window = Window::Chunked(chunk);
        }
        if has_norm {
            // The reference normalises after RoPE. The two commute, as RoPE preserves a head's
            // length.
            attention.qk_norm = QkNorm::Unweighted;
        }
    } else {
        attention.temperature = Some(temperature);
    }
    Ok(attention)
}
