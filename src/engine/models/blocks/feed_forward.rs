//! The feed-forward blocks.

use kiln_base::{Result, quoted};
use kiln_ir::{Expr, Stack, Unary, Value};

use crate::models::net::Net;
use crate::models::ollama;

pub fn squared_relu(x: Expr) -> Expr {
    let positive = x.max(0.0);
    positive.clone() * positive
}

impl Net<'_> {
    /// The activation that `key` names, as transformers spells it.
    pub fn activation(&self, key: &str, default: Unary) -> Result<Unary> {
        Ok(match self.source.get(key)? {
            None => default,
            Some("gelu" | "gelu_python") => Unary::GeluErf,
            Some(
                "gelu_pytorch_tanh" | "gelu_python_tanh" | "gelu_new" | "gelu_fast"
                | "gelu_accurate" | "geglu",
            ) => Unary::Gelu,
            Some("silu" | "swish" | "swiglu") => Unary::Silu,
            Some("tanh") => Unary::Tanh,
            Some(other) => return Err(self.source.bad_key(key, &format!("is {}", quoted(other)))),
        })
    }

    /// An MLP of two layers, as in the original Transformer.
    pub fn feed_forward(&mut self, x: Value, activation: Unary) -> Result<Value> {
        self.ungated_feed_forward(x, |up| up.apply(activation))
    }

    /// Like [`Self::feed_forward`], with any expression as the activation.
    pub fn ungated_feed_forward(
        &mut self,
        x: Value,
        activation: impl Fn(Expr) -> Expr,
    ) -> Result<Value> {
        self.ungated_unit(x, "", Stack::Single, activation)
    }

    /// Computes `down(activation(up(x)))`, from the tensors whose names end in `suffix`.
    pub(super) fn ungated_unit(
        &mut self,
        x: Value,
        suffix: &str,
        stack: Stack,
        activation: impl Fn(Expr) -> Expr,
    ) -> Result<Value> {
        let [up, down] = ["up", "down"].map(|part| format!("ffn_{part}{suffix}"));
        let up = self.matmul(x, up.as_str().into(), stack)?;
        let hidden = self.map(activation(up.into()))?;
        self.matmul(hidden, down.as_str().into(), stack)
    }

    /// SwiGLU or GeGLU (Shazeer, 2020).
    pub fn gated_feed_forward(&mut self, x: Value, activation: Unary) -> Result<Value> {
        self.gated_unit(x, "", Stack::Single, |gate, up| gate.apply(activation) * up)
    }

    /// Computes `down(combine(gate(x), up(x)))`, from the tensors whose names end in `suffix`.
    pub(super) fn gated_unit(
        &mut self,
        x: Value,
        suffix: &str,
        stack: Stack,
        combine: impl Fn(Expr, Expr) -> Expr,
    ) -> Result<Value> {
        let [gate, up, both, down] =
            ["gate", "up", "gate_up", "down"].map(|part| format!("ffn_{part}{suffix}"));
        let [gate, up] = if self.has(&gate) {
            [gate.as_str().into(), up.as_str().into()]
        } else {
            // Phi-3 and GLM-4 store the fused gate and up projections under the name of the latter.
            let fused = if self.has(&both) { &both } else { &up };
            let half = self.rows(fused)? / 2;
            match ollama::interleaves_gate_and_up(self.source.architecture) {
                true => self.split(fused, [1, 1], half)?,
                false => self.split(fused, [half, half], 1)?,
            }
        };
        let (gate, up) = (self.matmul(x, gate, stack)?, self.matmul(x, up, stack)?);
        self.check_same_width(gate, up)?;
        let mut hidden = self.map(combine(gate.into(), up.into()))?;
        if suffix.is_empty() && self.has("ffn_sub_norm") {
            hidden = self.rms_norm(hidden, "ffn_sub_norm")?;
        }
        self.matmul(hidden, down.as_str().into(), stack)
    }
}
