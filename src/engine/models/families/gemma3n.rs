//! Gemma 3n (Google, 2025). The residual is several streams, of which a layer computes the first
//! and predicts the others (AltUp; Baykal et al., 2023). It has a low-rank branch beside attention
//! (LAuReL; Menghani et al., 2024), and Gemma 4's per-layer embeddings and shared KV caches.

use std::f32::consts::FRAC_1_SQRT_2;

use kiln_base::Result;
use kiln_ir::{Expr, Stack, Unary, Value};

use super::{gemma, gemma4};
use crate::models::blocks::{Linear, SelfAttention};
use crate::models::net::Net;

/// The least mean square that a stream is divided by the root of.
const MIN_MEAN_SQUARE: f32 = 1e-5;

pub fn gemma3n(net: &mut Net) -> Result<()> {
    net.source.assume("final_logit_softcapping", 30.0);
    let streams = net.source.count("altup.num_inputs")?;
    let input_width = net.source.count("embedding_length_per_layer_input")?;
    let (x, inputs) = gemma4::embed_with_layer_inputs(net, input_width)?;
    let width = net.width(x);
    let others = net.linear(x, Linear::stacked("altup_proj", 1))?;
    let x = join_streams(net, x, others)?;

    let x = net.layers(x, |net, x| {
        let first = net.slice(x, 0, width)?;
        let weights = coefficients(net, first, "altup_predict_coef")?;
        let change = net.mix(x, Some(weights), [streams; 2])?;
        let predicted = net.add(x, change)?;
        let first = net.slice(predicted, 0, width)?;
        let computed = layer(net, first)?;

        let weights = coefficients(net, computed, "altup_correct_coef")?;
        let (error, weights) = (net.map(computed - first)?, net.map(weights + 1.0)?);
        let x = net.add_to_streams(predicted, error, weights)?;

        let (first, others) = split_streams(net, x, width)?;
        let scale = net.param("altup_correct_scale.weight")?;
        let h = net.map(first * scale)?;
        let h = gemma4::layer_input(net, h, inputs, input_width)?;
        let h = net.mix(h, None, [1, streams - 1])?;
        let others = net.add(others, h)?;
        net.concat(first, others, 1)
    })?;

    let (first, others) = split_streams(net, x, width)?;
    let others = net.matmul(others, "altup_unembd_proj".into(), Stack::Heads)?;
    let x = join_streams(net, first, others)?;
    let x = net.average_streams(x, streams)?;
    net.finish_normed(x)
}

fn layer(net: &mut Net, x: Value) -> Result<Value> {
    let attention = SelfAttention {
        window: net.window(0, 5)?,
        scale: Some(1.0),
        normed_values: true,
        ..SelfAttention::with_qk_norm(gemma::TWO_BASES)
    };
    let h = net.rms_norm(x, "attn_norm")?;
    let laurel = net.linear(h, "laurel_l")?;
    let laurel = net.linear(laurel, "laurel_r")?;
    let laurel = net.rms_norm(laurel, "laurel_post_norm")?;
    let attended = net.attention(h, attention)?;
    let attended = net.rms_norm(attended, "post_attention_norm")?;
    let x = net.map((x + attended + h + laurel) * FRAC_1_SQRT_2)?;

    net.residual(x, "ffn_norm", |net, h| {
        let h = feed_forward(net, h)?;
        net.rms_norm(h, "post_ffw_norm")
    })
}

/// The first layers keep only the part of the gate that is some standard deviations above its mean.
fn feed_forward(net: &mut Net, x: Value) -> Result<Value> {
    let deviations = net.source.in_layer::<f32>("activation_sparsity_scale")?;
    let Some(deviations) = deviations.filter(|&it| it != f32::NEG_INFINITY) else {
        return net.gated_feed_forward(x, Unary::Gelu);
    };
    let (gate, up) = (net.linear(x, "ffn_gate")?, net.linear(x, "ffn_up")?);
    net.check_same_width(gate, up)?;
    let centred = gate - net.mean(gate.into(), net.width(gate))?;
    let variance = net.mean(centred.clone() * centred.clone(), net.width(gate))?;
    let kept = (centred - variance.apply(Unary::Sqrt) * deviations).max(0.0);
    let h = net.map(kept.apply(Unary::Gelu) * up)?;
    net.linear(h, "ffn_down")
}

fn coefficients(net: &mut Net, x: Value, name: &str) -> Result<Value> {
    let h = net.rms_norm(x, "altup_router_norm")?;
    let h = net.linear(h, "altup_router")?;
    let h = net.map((h / net.width(x) as f32).apply(Unary::Tanh))?;
    net.linear(h, name)
}

fn split_streams(net: &mut Net, x: Value, width: usize) -> Result<(Value, Value)> {
    Ok((
        net.slice(x, 0, width)?,
        net.slice(x, width, net.width(x) - width)?,
    ))
}

/// Puts the other streams after the first, each scaled to its magnitude.
fn join_streams(net: &mut Net, first: Value, others: Value) -> Result<Value> {
    let width = net.width(first);
    let (target, own) = (
        net.mean(first * first, width)?,
        net.mean(others * others, width)?,
    );
    let ratio = target / Expr::from(own).max(MIN_MEAN_SQUARE);
    let others = net.map(others * ratio.apply(Unary::Sqrt))?;
    net.concat(first, others, 1)
}
