//! Mixture-of-experts (MoE) layers (Shazeer et al., 2017).

use kiln_base::{Error, Result};
use kiln_ir::{Epilogue, ExpertGroups, Expr, Gating, Route, Stack, Sum, Unary, Value};

use crate::models::net::Net;

/// How a family routes tokens to experts, wherever the file's metadata does not say.
#[derive(Clone, Copy)]
pub struct MoeConfig {
    pub gating: Gating,
    /// Whether the weights of a token's chosen experts are normalised to sum to 1.
    pub normalize: bool,
    /// The number of groups that the experts form, and the number of those that a token may use.
    pub groups: [usize; 2],
    /// Computes an expert's hidden layer from its gate and up projections.
    pub hidden: fn(Expr, Expr) -> Expr,
    /// Whether the router's weight scales an expert's input, as in Llama 4, and not its output.
    pub weight_before_ffn: bool,
}

impl MoeConfig {
    /// Mixtral's routing: a softmax over the chosen experts, which are SwiGLU units.
    pub const SOFTMAX: Self = Self {
        gating: Gating::Softmax,
        normalize: true,
        groups: [1, 1],
        hidden: swiglu,
        weight_before_ffn: false,
    };
}

fn swiglu(gate: Expr, up: Expr) -> Expr {
    gate.apply(Unary::Silu) * up
}

impl Net<'_> {
    /// The routed and shared experts of a layer that has a router, or else its dense SwiGLU block.
    pub fn dense_or_experts(&mut self, x: Value, moe: MoeConfig) -> Result<Value> {
        if !self.has("ffn_gate_inp") {
            return self.gated_feed_forward(x, Unary::Silu);
        }
        let shared = self.shared_expert(x)?;
        let logits = self.linear(x, "ffn_gate_inp")?;
        let routed = self.experts(x, logits, moe)?;
        shared.map_or(Ok(routed), |shared| self.add(shared, routed))
    }

    /// The weighted sum of the experts that the router's `logits` choose.
    pub fn experts(&mut self, x: Value, logits: Value, moe: MoeConfig) -> Result<Value> {
        let route = self.route(logits, moe)?;
        let top = route.top;
        let chosen = self.graph.push(route.into())?;
        let (stack, weights) = (Stack::Experts(chosen[0]), chosen[1]);
        let weights = weights * self.source.number("expert_weights_scale")?.unwrap_or(1.0);

        let y = if moe.weight_before_ffn {
            // The projections are linear, so scaling their results is the same as scaling the
            // input.
            let weighted = |y: Expr| y * weights.clone();
            let hidden = |gate, up| (moe.hidden)(weighted(gate), weighted(up));
            self.gated_unit(x, "_exps", stack, hidden)?
        } else {
            let y = self.gated_unit(x, "_exps", stack, moe.hidden)?;
            self.map(y * weights)?
        };
        Ok(self.graph.add(Sum {
            x: y,
            rows: top,
            epilogue: Epilogue::default(),
        })?)
    }

    fn route(&mut self, logits: Value, moe: MoeConfig) -> Result<Route> {
        let source = &self.source;
        let (gating, normalize) = match source.count_or("expert_gating_func", 0)? {
            0 => (moe.gating, moe.normalize),
            1 => (Gating::Softmax, moe.normalize),
            2 => (Gating::Sigmoid, moe.normalize),
            // This is a softmax over only the chosen logits, which equals a normalised full
            // softmax.
            3 => (Gating::Softmax, true),
            other => {
                return Err(Error::Unsupported(format!(
                    "the expert gating function {other} is not supported; use another model"
                )));
            }
        };
        let groups = ExpertGroups {
            count: source.count_or("expert_group_count", moe.groups[0])?,
            top: source.count_or("expert_group_used_count", moe.groups[1])?,
            // DeepSeek V2 ranks a group by its best expert, and V3 by its best two.
            best: if gating == Gating::Softmax { 1 } else { 2 },
        };
        Ok(Route {
            logits,
            top: source.count("expert_used_count")?,
            gating,
            groups: (groups.count > 1).then_some(groups),
            normalize: source.get("expert_weights_norm")?.unwrap_or(normalize),
            bias: self.optional_param("exp_probs_b.bias")?,
        })
    }

    /// The expert that every token uses, if there is one. Qwen's has a gate of its own.
    fn shared_expert(&mut self, x: Value) -> Result<Option<Value>> {
        if !self.has("ffn_down_shexp") {
            return Ok(None);
        }
        let has_gate = self.has("ffn_gate_inp_shexp");
        let gate = has_gate.then(|| self.linear(x, "ffn_gate_inp_shexp"));
        let y = self.gated_unit(x, "_shexp", Stack::Single, swiglu)?;
        let gated = |gate: Value| self.map(y * gate.apply(Unary::Sigmoid));
        gate.transpose()?.map_or(Ok(y), gated).map(Some)
    }
}
