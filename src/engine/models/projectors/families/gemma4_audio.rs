//! Gemma 4's audio tower: a Conformer (Gulati et al., 2020) that looks only backwards, with the relative
//! positions of Transformer-XL (Dai et al., 2019).
//!
//! A score there is `q·k + q·r(i - j)`. The second term has only a few values for each query, so it
//! becomes a part of the first: a key gains the one-hot code of `j mod PERIOD`, and a query gains its
//! few values, rotated to meet that code. Attention itself then needs nothing new.

use std::f32::consts::{E, LN_2};
use std::sync::Arc;

use kiln_base::Result;
use kiln_ir::{Conv, Expr, FloatRows, Slot, Stack, Unary, Unfold, Value, Window};
use kiln_media::Spectrogram;

use super::Family;
use crate::models::net::Net;
use crate::models::projectors::Processor;
use crate::models::projectors::audio::{Audio, Axes, Markers, Padding};
use crate::models::projectors::file::{ProjectorFile, TowerTensor, bad_tensor};

pub const FAMILY: Family = Family { rearrange, lower };

const MARKERS: Markers = Markers {
    placeholder: "<|audio|>",
    open: "<|audio>",
    close: "<audio|>",
};
const WINDOW: usize = 12;
/// At least the window, so that no two visible keys have the same code.
const PERIOD: usize = 16;
const SOFT_CAP: f32 = 50.0;
const CODES: &str = "codes";
const ROTATIONS: &str = "rotations";

/// Computes `r` for each distance, and spreads the queries' scale over all the heads.
fn rearrange(file: &mut ProjectorFile) -> Result<()> {
    let name = "a.blk.0.per_dim_scale.weight";
    let (head, width) = (
        file.tensor(name)?.len(),
        file.tensor("a.blk.0.ln2.weight")?.len(),
    );
    if !width.is_multiple_of(head) {
        return Err(bad_tensor(name, "has the wrong shape"));
    }
    file.change(["a.blk.", ".per_dim_scale.weight"], |scale| {
        let scale = Some(scale).filter(|it| it.len() == head)?;
        Some(TowerTensor::derived(&[width], move || {
            scale.floats().repeat(width / head)
        }))
    })?;
    file.change(["a.blk.", ".attn_k_rel.weight"], |weight| {
        let weight = Some(weight).filter(|it| it.shape() == (width, width))?;
        Some(TowerTensor::derived(
            &[head, PERIOD, width / head],
            move || {
                let (weight, mut keys) = (weight.floats(), Vec::new());
                let sinusoids =
                    Vec::from_iter((0..PERIOD).map(|distance| sinusoid(distance, width)));
                for rows in weight.chunks_exact(head * width) {
                    for sinusoid in &sinusoids {
                        let dot =
                            |row: &[f32]| row.iter().zip(sinusoid).map(|(a, b)| a * b).sum::<f32>();
                        keys.extend(rows.chunks_exact(width).map(dot));
                    }
                }
                keys
            },
        ))
    })
}

fn sinusoid(distance: usize, width: usize) -> Vec<f32> {
    let pairs = width / 2;
    let angle = |pair| distance as f32 * 1e4f32.powf(-(pair as f32) / (pairs.max(2) - 1) as f32);
    let angles = (0..pairs).map(angle);
    angles
        .clone()
        .map(f32::sin)
        .chain(angles.map(f32::cos))
        .collect()
}

/// Each key's code, and the indices that rotate each query's values, for so many tokens and heads.
fn relative_inputs(tokens: usize, heads: usize) -> Vec<FloatRows> {
    let rows = |input: &str, number: &dyn Fn(usize, usize) -> usize| FloatRows {
        input: input.into(),
        tokens: 0..tokens,
        numbers: (0..tokens * heads * PERIOD)
            .map(|at| number(at / PERIOD, at % PERIOD) as f32)
            .collect(),
    };
    let distance = |head: usize, code: usize| (head / heads + PERIOD - code) % PERIOD;
    vec![
        rows(CODES, &|head, code| usize::from(distance(head, code) == 0)),
        rows(ROTATIONS, &|head, code| {
            head * PERIOD + distance(head, code)
        }),
    ]
}

fn lower(net: &mut Net, _: &ProjectorFile) -> Result<Processor> {
    let heads = net.source.count("attention.head_count")?;
    let audio = Audio {
        spectrogram: Spectrogram::gemma4,
        padding: Padding::None,
        strides: &[2, 2],
        axes: Axes::TimeFrequency,
        more_inputs: Some(Arc::new(move |tokens| relative_inputs(tokens, heads))),
        ..Audio::read(net, MARKERS)?
    };
    let x = audio.subsample(net, |net, index, x| {
        let x = net.kernel(x, &format!("a.conv1d.{index}"))?;
        let x = net.layer_norm(x, &format!("a.conv1d.{index}.norm"))?;
        net.map(Expr::from(x).max(0.0))
    })?;
    let x = net.linear(x, "a.input_projection")?;
    let x = net.layers(x, |net, x| {
        let x = half_feed_forward(net, x, "")?;

        let h = net.rms_norm(x, "attn_pre_norm")?;
        let h = attention(net, h, heads)?;
        let h = net.rms_norm(h, "attn_post_norm")?;
        let x = net.add(x, h)?;

        let h = convolution(net, x)?;
        let x = net.add(x, h)?;

        let x = half_feed_forward(net, x, "_1")?;
        net.rms_norm(x, "ln2")
    })?;
    let x = net.linear(x, "a.pre_encode.out")?;
    let x = net.unweighted_norm(x)?;
    let x = net.linear(x, "mm.a.input_projection")?;
    net.give_embeddings(x)?;
    audio.done()
}

fn half_feed_forward(net: &mut Net, x: Value, suffix: &str) -> Result<Value> {
    let [norm, up, down, post] =
        ["norm", "up", "down", "post_norm"].map(|it| format!("ffn_{it}{suffix}"));
    let h = net.rms_norm(x, &norm)?;
    let h = net.linear(h, &*up)?;
    let h = net.map(h.apply(Unary::Silu))?;
    let h = net.linear(h, &*down)?;
    let h = net.rms_norm(h, &post)?;
    net.check_same_width(x, h)?;
    net.map(h * 0.5 + x)
}

fn attention(net: &mut Net, x: Value, heads: usize) -> Result<Value> {
    let (dim, taps) = (net.width(x) / heads, heads * PERIOD);
    let (scale, q) = (net.param("per_dim_scale.weight")?, net.linear(x, "attn_q")?);
    let q = net.map(q * scale * ((dim as f32).sqrt() * LN_2).recip())?;
    let by_distance = net.matmul(q, "attn_k_rel".into(), Stack::Heads)?;
    let indices = net.input(ROTATIONS, taps)?;
    let by_code = net.graph.add(Unfold {
        x: by_distance,
        indices,
        channels: 1,
        taps,
        interleaved: false,
    })?;
    let q = net.concat(q, by_code, heads)?;

    let (codes, k) = (net.input(CODES, taps)?, net.linear(x, "attn_k")?);
    let k = net.map(k * ((1.0 + E).ln() / LN_2))?;
    let k = net.concat(k, codes, heads)?;
    let v = net.linear(x, "attn_v")?;
    let mut attention = net.encoder_attention([q, k, v], heads, Window::Sliding(WINDOW))?;
    (attention.scale, attention.soft_cap, attention.bidirectional) = (1.0, Some(SOFT_CAP), false);
    let attended = net.graph.add(attention)?;
    net.linear(attended, "attn_out")
}

/// The converter has swapped the names of this module's two norms.
fn convolution(net: &mut Net, x: Value) -> Result<Value> {
    let (h, width) = (net.rms_norm(x, "conv_norm")?, net.width(x));
    let [value, gate] = net.split("conv_pw1", [width; 2], 1)?;
    let (value, gate) = (net.linear(h, value)?, net.linear(h, gate)?);
    let x = net.map(value * gate.apply(Unary::Sigmoid))?;
    let taps = net.param("conv_dw.weight")?;
    let width = net.width(taps).saturating_sub(width);
    let (slot, epilogue) = (net.graph.add(Slot { width })?, Default::default());
    let h = net.graph.add(Conv {
        x,
        taps,
        dilation: 1,
        slot,
        epilogue,
    })?;
    let h = net.rms_norm(h, "norm_conv")?;
    let h = net.map(h.apply(Unary::Silu))?;
    net.linear(h, "conv_pw2")
}
