//! The feed-forward blocks.

use kiln_base::Result;
use kiln_ir::{Expr, Stack, Unary, Value};

use crate::models::net::Net;
use crate::models::ollama;

impl Net<'_> {
    /// An MLP of two layers, as in the original Transformer.
    pub fn feed_forward(&mut self, x: Value, activation: Unary) -> Result<Value> {
        let up = self.linear(x, "ffn_up")?;
        let hidden = self.map(up.apply(activation))?;
        self.linear(hidden, "ffn_down")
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
        let hidden = self.map(combine(gate.into(), up.into()))?;
        self.matmul(hidden, down.as_str().into(), stack)
    }
}
