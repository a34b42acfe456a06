//! Residuals that are several streams side by side, and manifold-constrained hyper-connections
//! (mHC; Xie et al., 2025) between those and the blocks.

use kiln_base::Result;
use kiln_ir::{Epilogue, Expr, Mean, Mix, Param, Sinkhorn, Slice, Unary, Value};

use super::linear::Linear;
use crate::models::net::Net;

/// The settings of mHC, which are the same in every layer.
#[derive(Clone, Copy)]
pub struct HyperConnections {
    pub streams: usize,
    iterations: usize,
    eps: f32,
}

impl Net<'_> {
    /// Makes `outputs` streams of `inputs`. See [`Mix`].
    pub fn mix(
        &mut self,
        x: Value,
        weights: Option<Value>,
        [inputs, outputs]: [usize; 2],
    ) -> Result<Value> {
        Ok(self.graph.add(Mix {
            x,
            weights,
            inputs,
            outputs,
            epilogue: Epilogue::default(),
        })?)
    }

    pub fn average_streams(&mut self, x: Value, streams: usize) -> Result<Value> {
        let sum = self.mix(x, None, [streams, 1])?;
        self.map(sum / streams as f32)
    }

    /// Adds `h` to each stream of `x`, times that stream's weight.
    pub fn add_to_streams(&mut self, x: Value, h: Value, weights: Value) -> Result<Value> {
        let spread = self.mix(h, Some(weights), [1, self.width(weights)])?;
        self.add(x, spread)
    }

    /// The mean of `expr` over each run of `group` numbers.
    pub fn mean(&mut self, expr: Expr, group: usize) -> Result<Value> {
        let x = self.map(expr)?;
        Ok(self.graph.add(Mean { x, group })?)
    }

    pub fn slice(&mut self, x: Value, start: usize, width: usize) -> Result<Value> {
        Ok(self.graph.add(Slice { x, start, width })?)
    }
}

impl HyperConnections {
    pub fn read(net: &Net) -> Result<Self> {
        let (source, eps) = (&net.source, "hyper_connection.epsilon");
        Ok(Self {
            streams: source.count("hyper_connection.count")?,
            iterations: source.count("hyper_connection.sinkhorn_iterations")?,
            eps: (source.any_number(eps)?).ok_or_else(|| source.bad_key(eps, "is missing"))?,
        })
    }

    /// Runs `block` on a mixture of the streams, after the RMS norm `SIDE_norm`, and adds its
    /// result to other mixtures of them. The tensors `hc_SIDE_*` give the weights of all three.
    pub fn around(
        self,
        net: &mut Net,
        x: Value,
        side: &str,
        block: impl FnOnce(&mut Net, Value) -> Result<Value>,
    ) -> Result<Value> {
        let (streams, iterations, eps) = (self.streams, self.iterations, self.eps);
        let lens = [streams, streams, streams * streams];
        let [read, write, carry] = logits(net, x, &format!("hc_{side}"), lens)?;
        let read = net.map(read.apply(Unary::Sigmoid) + eps)?;
        let write = net.map(write.apply(Unary::Sigmoid) * 2.0)?;
        let carry = net.map(carry)?;
        let carry = net.graph.add(Sinkhorn {
            x: carry,
            streams,
            iterations,
            eps,
        })?;

        let h = net.mix(x, Some(read), [streams, 1])?;
        let x = net.mix(x, Some(carry), [streams, streams])?;
        let h = net.rms_norm(h, &format!("{side}_norm"))?;
        let h = block(net, h)?;
        net.add_to_streams(x, h, write)
    }

    /// The learned mixture of the streams that goes to the output.
    pub fn collapse(self, net: &mut Net, x: Value) -> Result<Value> {
        let [read] = logits(net, x, "output_hc", [self.streams])?;
        let read = net.map(read.apply(Unary::Sigmoid) + self.eps)?;
        net.mix(x, Some(read), [self.streams, 1])
    }
}

/// The parts of `NAME_fn` times the normalised streams, each with its scale and its bias.
fn logits<const N: usize>(
    net: &mut Net,
    x: Value,
    name: &str,
    lens: [usize; N],
) -> Result<[Expr; N]> {
    let [weight, scale, base] =
        ["fn", "scale.weight", "base.weight"].map(|it| format!("{name}_{it}"));
    let parts: [Linear; N] = net.split(&weight, lens, 1)?;
    let (scales, biases) = (net.vector(&scale)?, net.vector(&base)?);
    if (scales.width, biases.width) != (N, lens.iter().sum()) {
        return Err(net
            .source
            .bad_tensor(&base, "or its scale does not fit the streams"));
    }
    let normed = net.unweighted_norm(x)?;
    let (mut logits, mut start) = ([const { Expr::Const(0.0) }; N], 0);
    for (index, (part, width)) in parts.into_iter().zip(lens).enumerate() {
        let scale = net.graph.add(Param {
            start: index,
            width: 1,
            ..scales.clone()
        })?;
        let bias = net.graph.add(Param {
            start,
            width,
            ..biases.clone()
        })?;
        logits[index] = net.linear(normed, part)? * scale + bias;
        start += width;
    }
    Ok(logits)
}
