//! The recurrent blocks, which carry a state of fixed size from token to token.

use kiln_base::Result;
use kiln_ir::{Conv, DeltaRule, Epilogue, Recurrence, Slot, SsmScan, Unary, Value};

use super::linear::Linear;
use crate::models::net::Net;

/// The epsilon of the L2 norm of the delta rule's queries and keys, whatever the model's epsilon
/// is.
const L2_NORM_EPS: f32 = 1e-6;

/// Which value heads share a key head.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum HeadOrder {
    /// Consecutive value heads share one.
    Grouped,
    /// Value head `i` uses key head `i % key_heads`.
    Cyclic,
}

impl Net<'_> {
    /// Mamba 2's mixer (Dao and Gu, 2024).
    pub fn mamba(&mut self, x: Value) -> Result<Value> {
        let shape = self.recurrence(HeadOrder::Grouped)?;
        let (keys, values) = widths(shape);
        let [gate, xbc, dt] = self.split("ssm_in", [values, values + 2 * keys, shape.heads], 1)?;
        let (gate, xbc) = (self.linear(x, gate)?, self.linear(x, xbc)?);
        let dt = self.time_step(x, dt)?;

        let xbc = self.causal_conv(xbc, "ssm_conv1d")?;
        let scan = SsmScan {
            xbc: self.map(xbc.apply(Unary::Silu))?,
            dt,
            a: self.param("ssm_a")?,
            d: self.param("ssm_d")?,
            slot: self.slot(shape.slot_width())?,
            shape,
        };
        let y = self.graph.add(scan)?;
        let y = self.map(y * gate.apply(Unary::Silu))?;
        let y = self.group_norm(y, "ssm_norm", values / shape.key_heads)?;
        self.linear(y, "ssm_out")
    }

    /// Gated DeltaNet's mixer (Yang et al., 2024).
    pub fn gated_delta_net(&mut self, x: Value, order: HeadOrder) -> Result<Value> {
        let shape = self.recurrence(order)?;
        let [qkv, gate] = self.qkv_and_gate(x, shape)?;
        let [beta, alpha] = if self.has("ssm_ba") {
            let heads_per_key = shape.heads / shape.key_heads;
            self.split("ssm_ba", [heads_per_key; 2], shape.key_heads)?
        } else if self.has("ssm_beta_alpha") {
            self.split("ssm_beta_alpha", [shape.heads; 2], 1)?
        } else {
            ["ssm_beta".into(), "ssm_alpha".into()]
        };
        let beta = self.linear(x, beta)?;
        let beta = self.map(beta.apply(Unary::Sigmoid))?;
        let (dt, a) = (self.time_step(x, alpha)?, self.param("ssm_a")?);
        self.check_same_width(dt, a)?;
        let decay = self.map(dt * a)?;

        let qkv = self.causal_conv(qkv, "ssm_conv1d")?;
        let rule = DeltaRule {
            qkv: self.map(qkv.apply(Unary::Silu))?,
            decay,
            beta,
            slot: self.slot(shape.slot_width())?,
            shape,
            eps: L2_NORM_EPS,
        };
        let y = self.graph.add(rule)?;
        let y = self.group_norm(y, "ssm_norm", shape.value_dim)?;
        self.check_same_width(y, gate)?;
        let y = self.map(y * gate.apply(Unary::Silu))?;
        self.linear(y, "ssm_out")
    }

    /// Convolves each column over time with `NAME.weight`, and adds any `NAME.bias`.
    pub fn causal_conv(&mut self, x: Value, name: &str) -> Result<Value> {
        if !self.source.is_causal()? {
            let fault = "is false in a model that can only look back";
            return Err(self.source.bad_key("attention.causal", fault));
        }
        let taps = self.param(&format!("{name}.weight"))?;
        let conv = Conv {
            x,
            taps,
            slot: self.slot(self.width(taps).saturating_sub(self.width(x)))?,
            epilogue: Epilogue::default(),
        };
        let y = self.graph.add(conv)?;
        let bias = self.optional_param(&format!("{name}.bias"))?;
        bias.map_or(Ok(y), |bias| self.add(y, bias))
    }

    fn slot(&mut self, width: usize) -> Result<Value> {
        Ok(self.graph.add(Slot { width })?)
    }

    fn recurrence(&self, order: HeadOrder) -> Result<Recurrence> {
        let count = |key| self.source.count(key);
        let (inner, heads) = (count("ssm.inner_size")?, count("ssm.time_step_rank")?);
        if !inner.is_multiple_of(heads) {
            let fault = "does not fit the heads";
            return Err(self.source.bad_key("ssm.inner_size", fault));
        }
        Ok(Recurrence {
            heads,
            key_heads: count("ssm.group_count")?,
            key_dim: count("ssm.state_size")?,
            value_dim: inner / heads,
            cyclic: order == HeadOrder::Cyclic,
        })
    }

    fn time_step(&mut self, x: Value, linear: Linear) -> Result<Value> {
        let (dt, bias) = (self.linear(x, linear)?, self.param("ssm_dt.bias")?);
        let dt = self.add(dt, bias)?;
        self.map(dt.apply(Unary::Softplus))
    }

    /// The delta rule's input and the gate of its output, from any of the three layouts that files
    /// use.
    fn qkv_and_gate(&mut self, x: Value, shape: Recurrence) -> Result<[Value; 2]> {
        let (keys, values) = widths(shape);
        if self.has("ssm_in") {
            let (key, shared) = (shape.key_dim, values / shape.key_heads);
            let parts = self.split("ssm_in", [key, key, shared, shared], shape.key_heads)?;
            let [q, k, v, gate] = parts.map(|part| self.linear(x, part));
            let qk = self.concat(q?, k?, 1)?;
            return Ok([self.concat(qk, v?, 1)?, gate?]);
        }
        let [qkv, gate] = match self.has("attn_qkv_gate") {
            true => self.split("attn_qkv_gate", [2 * keys + values, values], 1)?,
            false => ["attn_qkv".into(), "attn_gate".into()],
        };
        Ok([self.linear(x, qkv)?, self.linear(x, gate)?])
    }
}

/// Returns the width of a token's keys, and that of its values.
fn widths(shape: Recurrence) -> (usize, usize) {
    (
        shape.key_heads * shape.key_dim,
        shape.heads * shape.value_dim,
    )
}
