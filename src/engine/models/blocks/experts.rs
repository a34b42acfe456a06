//! Mixtures of experts (Shazeer et al., 2017).

use kiln_base::{Error, Result};
use kiln_ir::{Epilogue, ExpertGroups, Expr, Gating, Route, Stack, Sum, Unary, Value};

use crate::models::net::Net;

/// How a family routes, where the keys do not say.
#[derive(Clone, Copy)]
pub struct Mixture {
    pub gating: Gating,
    /// The weights of a token's experts are made to sum to 1.
    pub normalize: bool,
    /// The experts form this many groups, of which a token uses so many.
    pub groups: [usize; 2],
    /// An expert's hidden layer, from its gate and its up projection.
    pub hidden: fn(Expr, Expr) -> Expr,
    /// An expert's weight scales its input, and not its output.
    pub weights_input: bool,
}

impl Mixture {
    /// A softmax over the chosen experts, which are SwiGLU units: Mixtral's way.
    pub const SOFTMAX: Self = Self {
        gating: Gating::Softmax,
        normalize: true,
        groups: [1, 1],
        hidden: swiglu,
        weights_input: false,
    };
}

fn swiglu(gate: Expr, up: Expr) -> Expr {
    gate.apply(Unary::Silu) * up
}

impl Net<'_> {
    /// The routed and shared experts of a layer that has a router; else its one SwiGLU unit.
    pub fn dense_or_experts(&mut self, x: Value, mixture: Mixture) -> Result<Value> {
        if !self.has("ffn_gate_inp") {
            return self.gated_feed_forward(x, Unary::Silu);
        }
        let shared = self.shared_expert(x)?;
        let logits = self.linear(x, "ffn_gate_inp")?;
        let routed = self.experts(x, logits, mixture)?;
        shared.map_or(Ok(routed), |shared| self.add(shared, routed))
    }

    /// The weighted sum of the experts that the router's `logits` choose.
    pub fn experts(&mut self, x: Value, logits: Value, mixture: Mixture) -> Result<Value> {
        let route = self.route(logits, mixture)?;
        let top = route.top;
        let chosen = self.graph.push(route.into())?;
        let (stack, weights) = (Stack::Experts(chosen[0]), chosen[1]);
        let weights = weights * self.source.number("expert_weights_scale")?.unwrap_or(1.0);

        let y = if mixture.weights_input {
            // The projections are linear, so their results can be scaled in the input's place.
            let weighted = |y: Expr| y * weights.clone();
            let hidden = |gate, up| (mixture.hidden)(weighted(gate), weighted(up));
            self.gated_unit(x, "_exps", stack, hidden)?
        } else {
            let y = self.gated_unit(x, "_exps", stack, mixture.hidden)?;
            self.map(y * weights)?
        };
        Ok(self.graph.add(Sum {
            x: y,
            rows: top,
            epilogue: Epilogue::default(),
        })?)
    }

    fn route(&mut self, logits: Value, mixture: Mixture) -> Result<Route> {
        let source = &self.source;
        let (gating, normalize) = match source.count_or("expert_gating_func", 0)? {
            0 => (mixture.gating, mixture.normalize),
            1 => (Gating::Softmax, mixture.normalize),
            2 => (Gating::Sigmoid, mixture.normalize),
            // A softmax over the chosen logits alone.
            3 => (Gating::Softmax, true),
            other => {
                return Err(Error::Unsupported(format!(
                    "the expert gating function {other} is not supported; use another model"
                )));
            }
        };
        let groups = ExpertGroups {
            count: source.count_or("expert_group_count", mixture.groups[0])?,
            top: source.count_or("expert_group_used_count", mixture.groups[1])?,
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
