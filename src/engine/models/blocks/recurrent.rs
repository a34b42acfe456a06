//! The recurrent blocks, which carry a state of fixed size from token to token.

use kiln_base::Result;
use kiln_ir::{Conv, DeltaRule, Epilogue, Expr, Recurrence, Slot, SsmScan, Unary, Value};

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
        let mut y = self.map(y * gate.apply(Unary::Silu))?;
        if self.has("ssm_norm") {
            y = self.group_norm(y, "ssm_norm", values / shape.key_heads)?;
        }
        self.linear(y, "ssm_out")
    }

    /// Mamba 1's mixer (Gu and Dao, 2023).
    pub fn selective_scan(&mut self, x: Value) -> Result<Value> {
        let count = |key| self.source.count(key);
        let (rank, key_dim) = (count("ssm.time_step_rank")?, count("ssm.state_size")?);
        let shape = Recurrence {
            heads: count("ssm.inner_size")?,
            key_heads: 1,
            key_dim,
            value_dim: 1,
            cyclic: false,
        };
        let [h, gate] = self.split("ssm_in", [shape.heads; 2], 1)?;
        let (h, gate) = (self.linear(x, h)?, self.linear(x, gate)?);
        let h = self.causal_conv(h, "ssm_conv1d")?;
        let h = self.map(h.apply(Unary::Silu))?;

        let [dt, b, c] = self.split("ssm_x", [rank, key_dim, key_dim], 1)?;
        let dt = self.scan_input(h, dt, "ssm_dt_norm")?;
        let (b, c) = (
            self.scan_input(h, b, "ssm_b_norm")?,
            self.scan_input(h, c, "ssm_c_norm")?,
        );
        let dt = self.linear(dt, "ssm_dt")?;
        let bc = self.concat(b, c, 1)?;
        let a = self.param("ssm_a")?;
        if self.width(a) != shape.slot_width() {
            return Err(self.source.bad_tensor("ssm_a", "does not fit the state"));
        }
        let scan = SsmScan {
            xbc: self.concat(h, bc, 1)?,
            dt: self.map(dt.apply(Unary::Softplus))?,
            a,
            d: self.param("ssm_d")?,
            slot: self.slot(shape.slot_width())?,
            shape,
        };
        let y = self.graph.add(scan)?;
        let y = self.map(y * gate.apply(Unary::Silu))?;
        self.linear(y, "ssm_out")
    }

    /// One of Mamba 1's projections, which Jamba normalises with a gain and FalconMamba without.
    fn scan_input(&mut self, x: Value, part: Linear, norm: &str) -> Result<Value> {
        let y = self.linear(x, part)?;
        match (self.has(norm), self.source.get("ssm.dt_b_c_rms")?) {
            (true, _) => self.rms_norm(y, norm),
            (false, Some(true)) => self.unweighted_norm(y),
            (false, _) => Ok(y),
        }
    }

    /// Gated DeltaNet's mixer (Yang et al., 2024), whose output gate has `activation`.
    pub fn gated_delta_net(
        &mut self,
        x: Value,
        order: HeadOrder,
        activation: Unary,
    ) -> Result<Value> {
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
        let qkv = self.map(qkv.apply(Unary::Silu))?;
        let y = self.gated_delta_rule([qkv, decay, beta], shape, (gate, activation))?;
        self.linear(y, "ssm_out")
    }

    /// Kimi's delta attention, or KDA (Kimi Team, 2025), which has a decay for each channel.
    pub fn kimi_delta_attention(&mut self, x: Value) -> Result<Value> {
        let (heads, dim) = (self.rows("ssm_beta")?, self.source.count("kda.head_dim")?);
        let shape = Recurrence {
            heads,
            key_heads: heads,
            key_dim: dim,
            value_dim: dim,
            cyclic: false,
        };
        let parts = match self.has("attn_qkv") {
            true => self.split("attn_qkv", [heads * dim; 3], 1)?,
            false => ["attn_q", "attn_k", "attn_v"].map(Linear::from),
        };
        let mut qkv = Vec::new();
        for (part, letter) in parts.into_iter().zip(["q", "k", "v"]) {
            let h = self.linear(x, part)?;
            let h = self.causal_conv(h, &format!("ssm_conv1d_{letter}"))?;
            qkv.push(self.map(h.apply(Unary::Silu))?);
        }
        let qk = self.concat(qkv[0], qkv[1], 1)?;
        let qkv = self.concat(qk, qkv[2], 1)?;

        let beta = self.linear(x, "ssm_beta")?;
        let beta = self.map(beta.apply(Unary::Sigmoid))?;
        let (decay, gate) = (self.channel_decay(x, beta)?, self.low_rank(x, "ssm_g")?);
        self.check_same_width(decay, gate)?;
        let y = self.gated_delta_rule([qkv, decay, beta], shape, (gate, Unary::Sigmoid))?;
        self.linear(y, "attn_output")
    }

    /// The logarithm of KDA's decay. `per_head` has a number for each head.
    fn channel_decay(&mut self, x: Value, per_head: Value) -> Result<Value> {
        let (bias, a) = (self.param("ssm_dt.bias")?, self.param("ssm_a")?);
        self.check_same_width(a, per_head)?;
        let dt = self.low_rank(x, "ssm_f")?;
        let dt = self.add(dt, bias)?;
        // Files differ in the sign that they give the rate.
        let rate = Expr::from(a).abs();
        let is_bounded = self.source.get("kda.safe_gate")?.unwrap_or(true);
        self.map(match self.source.any_number("kda.gate_lower_bound")? {
            Some(bound) if is_bounded => (dt * rate).apply(Unary::Sigmoid) * bound,
            _ => dt.apply(Unary::Softplus) * rate * -1.0,
        })
    }

    /// The projection `NAME_a`, and then `NAME_b` unless the first has the full rank.
    fn low_rank(&mut self, x: Value, name: &str) -> Result<Value> {
        let (h, second) = (self.linear(x, &*format!("{name}_a"))?, format!("{name}_b"));
        match self.has(&second) {
            true => self.linear(h, &*second),
            false => Ok(h),
        }
    }

    /// The delta rule, then a norm of each head, and then a gate.
    fn gated_delta_rule(
        &mut self,
        [qkv, decay, beta]: [Value; 3],
        shape: Recurrence,
        (gate, activation): (Value, Unary),
    ) -> Result<Value> {
        let rule = DeltaRule {
            qkv,
            decay,
            beta,
            slot: self.slot(shape.slot_width())?,
            shape,
            eps: L2_NORM_EPS,
        };
        let y = self.graph.add(rule)?;
        let y = self.group_norm(y, "ssm_norm", shape.value_dim)?;
        self.check_same_width(y, gate)?;
        self.map(y * gate.apply(activation))
    }

    /// Convolves each column over time with `NAME.weight`, and adds any `NAME.bias`.
    pub fn causal_conv(&mut self, x: Value, name: &str) -> Result<Value> {
        self.dilated_conv(x, name, 1)
    }

    pub fn dilated_conv(&mut self, x: Value, name: &str, dilation: usize) -> Result<Value> {
        if !self.source.is_causal()? {
            let fault = "is false in a model that can only look back";
            return Err(self.source.bad_key("attention.causal", fault));
        }
        let taps = self.param(&format!("{name}.weight"))?;
        let conv = Conv {
            x,
            taps,
            dilation,
            slot: self.slot(self.width(taps).saturating_sub(self.width(x)) * dilation)?,
            epilogue: Epilogue::default(),
        };
        let y = self.graph.add(conv)?;
        let bias = self.optional_param(&format!("{name}.bias"))?;
        bias.map_or(Ok(y), |bias| self.add(y, bias))
    }

    pub fn slot(&mut self, width: usize) -> Result<Value> {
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
