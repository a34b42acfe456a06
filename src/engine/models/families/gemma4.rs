//! Gemma 4 (Google): Gemma 3 with normalised values and a scale for each layer. The small models
//! add per-layer embeddings and share KV caches between layers; the MoE model has experts beside
//! its dense MLP.

use std::f32::consts::FRAC_1_SQRT_2;

use kiln_base::Result;
use kiln_ir::{Input, NormKind, Normalize, Stack, Unary, Value, Window};

use super::gemma;
use crate::models::blocks::{Guess, MoeConfig, QkNorm, SelfAttention};
use crate::models::net::Net;

const MOE: MoeConfig = MoeConfig {
    hidden: |gate, up| gate.apply(Unary::Gelu) * up,
    ..MoeConfig::SOFTMAX
};

pub fn gemma4(net: &mut Net) -> Result<()> {
    let (x, inputs) = match net.source.count_or("embedding_length_per_layer_input", 0)? {
        0 => (gemma::embed(net)?, None),
        width => {
            let (x, inputs) = embed_with_layer_inputs(net, width)?;
            (x, Some((inputs, width)))
        }
    };
    let x = net.layers(x, |net, x| layer(net, x, inputs))?;
    let x = net.rms_norm(x, "output_norm")?;
    net.finish(x)?;
    net.draft_head(x, gemma::embed, assistant)
}

/// The draft head is a narrow Gemma 4, all of whose layers share the model's last KV caches.
fn assistant(net: &mut Net, embedding: Value, state: Value) -> Result<Guess> {
    let both = net.concat(embedding, state, 1)?;
    let mut x = net.linear(both, "nextn.pre_projection")?;
    for index in 0..net.source.layers()? {
        net.source.layer = Some(index);
        x = layer(net, x, None)?;
    }
    let hidden = net.rms_norm(x, "output_norm")?;
    let state = net.linear(hidden, "nextn.post_projection")?;
    Ok(Guess { hidden, state })
}

/// `inputs` are the per-layer embeddings, with their width in each layer.
fn layer(net: &mut Net, x: Value, inputs: Option<(Value, usize)>) -> Result<Value> {
    let window = net.window(0, 6)?;
    let attention = SelfAttention {
        window,
        spans: window != Window::All,
        qk_norm: QkNorm::Heads(NormKind::Rms),
        scale: Some(1.0),
        normed_values: true,
        ..SelfAttention::with(gemma::TWO_BASES)
    };
    let h = net.rms_norm(x, "attn_norm")?;
    let h = net.attention(h, attention)?;
    let h = net.rms_norm(h, "post_attention_norm")?;
    let x = net.add(x, h)?;

    let h = net.rms_norm(x, "ffn_norm")?;
    let mut h = net.gated_feed_forward(h, Unary::Gelu)?;
    if net.has("ffn_gate_inp") {
        let dense = net.rms_norm(h, "post_ffw_norm_1")?;
        let routed = experts(net, x)?;
        h = net.add(dense, routed)?;
    }
    let h = net.rms_norm(h, "post_ffw_norm")?;
    let mut x = net.add(x, h)?;

    if let Some((inputs, width)) = inputs {
        let h = layer_input(net, x, inputs, width)?;
        x = net.add(x, h)?;
    }
    let scale = net.optional_param("layer_output_scale.weight")?;
    scale.map_or(Ok(x), |scale| net.map(x * scale))
}

/// The router has a norm of its own, whose gain is `ffn_gate_inp.scale`.
fn experts(net: &mut Net, x: Value) -> Result<Value> {
    let gain = Some(net.param("ffn_gate_inp.scale")?);
    let plain = net.plain_norm(NormKind::Rms)?;
    let normed = net.graph.norm(x, Normalize { gain, ..plain })?;
    let router = net.matrix("ffn_gate_inp.weight")?;
    let router = net.graph.add(router)?;
    let logits = net.graph.matmul(normed, router, Stack::Single)?;
    let logits = net.map(logits / (net.width(x) as f32).sqrt())?;

    let h = net.rms_norm(x, "pre_ffw_norm_2")?;
    let h = net.experts(h, logits, MOE)?;
    net.rms_norm(h, "post_ffw_norm_2")
}

/// Returns the embeddings, and the per-layer ones, which are `width` wide for each layer: a lookup
/// of the token, mixed with a projection of its main embedding.
pub fn embed_with_layer_inputs(net: &mut Net, width: usize) -> Result<(Value, Value)> {
    // The table may be on the host, so it is read before anything else.
    let own = net.embedding("per_layer_token_embd", Input::Tokens)?;
    let own = net.map(own * (width as f32).sqrt())?;
    let x = gemma::embed(net)?;
    let projected = net.linear(x, "per_layer_model_proj")?;
    let projected = net.map(projected / (net.width(x) as f32).sqrt())?;
    let projected = net.group_norm(projected, "per_layer_proj_norm", width)?;
    let sum = net.add(own, projected)?;
    Ok((x, net.map(sum * FRAC_1_SQRT_2)?))
}

/// What this layer's embedding adds, under a gate of `x`.
pub fn layer_input(net: &mut Net, x: Value, inputs: Value, width: usize) -> Result<Value> {
    let input = net.slice(inputs, net.layer() * width, width)?;
    let gate = net.linear(x, "inp_gate")?;
    net.check_same_width(gate, input)?;
    let h = net.map(gate.apply(Unary::Gelu) * input)?;
    let h = net.linear(h, "proj")?;
    net.rms_norm(h, "post_norm")
}
