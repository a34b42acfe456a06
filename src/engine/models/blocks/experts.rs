//! Mixture-of-experts (MoE) layers (Shazeer et al., 2017).

use kiln_base::{Error, Result};
use kiln_ir::{Epilogue, ExpertGroups, Expr, Gating, Input, Route, Stack, Sum, Unary, Value};

use crate::models::net::Net;

/// How a family routes tokens to experts, wherever the file's metadata does not say.
#[derive(Clone, Copy)]
pub struct MoeConfig {
    pub gating: Gating,
    /// Whether the weights of a token's chosen experts are normalised to sum to 1.
    pub normalize: bool,
    /// The number of groups that the experts form, and the number of those that a token may use.
    pub groups: [usize; 2],
    /// Computes the hidden layer of an expert or a dense block from its gate and up projections.
    pub hidden: fn(Expr, Expr) -> Expr,
    /// The activation of units that have no gate, which takes the place of `hidden`.
    pub ungated: Option<fn(Expr) -> Expr>,
    /// Where the limits that the metadata gives for SwiGLU apply.
    pub clamp: Option<Clamp>,
    /// Whether the router's weight scales an expert's input, as in Llama 4, and not its output.
    pub weight_before_ffn: bool,
}

/// Where SwiGLU's gate is held below a limit. Its up projection is held within that too.
#[derive(Clone, Copy, PartialEq)]
pub enum Clamp {
    BeforeActivation,
    AfterActivation,
}

impl MoeConfig {
    /// Mixtral's routing: a softmax over the chosen experts, which are SwiGLU units.
    pub const SOFTMAX: Self = Self {
        gating: Gating::Softmax,
        normalize: true,
        groups: [1, 1],
        hidden: swiglu,
        ungated: None,
        clamp: None,
        weight_before_ffn: false,
    };

    pub const UNNORMALIZED_SOFTMAX: Self = Self {
        normalize: false,
        ..Self::SOFTMAX
    };

    /// DeepSeek V3's routing.
    pub const SIGMOID: Self = Self {
        gating: Gating::Sigmoid,
        ..Self::SOFTMAX
    };

    /// The same, for a family whose files say so if the weights are normalised.
    pub const UNNORMALIZED_SIGMOID: Self = Self {
        normalize: false,
        ..Self::SIGMOID
    };
}

fn swiglu(gate: Expr, up: Expr) -> Expr {
    gate.apply(Unary::Silu) * up
}

impl Net<'_> {
    /// The routed and shared experts of a layer that has a router, or else its dense block.
    pub fn dense_or_experts(&mut self, x: Value, moe: MoeConfig) -> Result<Value> {
        if !self.has("ffn_gate_inp") {
            return self.unit(x, "", Stack::Single, moe);
        }
        let shared = self.shared_expert(x, moe)?;
        // The experts may work in a narrower space, as in Nemotron 3 Super.
        let is_latent = self.has("ffn_latent_down");
        let input = if is_latent {
            self.linear(x, "ffn_latent_down")?
        } else {
            x
        };
        let logits = self.linear(x, "ffn_gate_inp")?;
        let mut routed = self.experts(input, logits, moe)?;
        if is_latent {
            routed = self.linear(routed, "ffn_latent_up")?;
        }
        shared.map_or(Ok(routed), |shared| self.add(shared, routed))
    }

    /// An expert or a dense block, from the tensors whose names end in `suffix`.
    fn unit(&mut self, x: Value, suffix: &str, stack: Stack, moe: MoeConfig) -> Result<Value> {
        if let Some(activation) = moe.ungated {
            return self.ungated_unit(x, suffix, stack, activation);
        }
        let Some((clamp, limit)) = self.swiglu_limit(moe, stack)? else {
            return self.gated_unit(x, suffix, stack, moe.hidden);
        };
        self.gated_unit(x, suffix, stack, |gate, up| {
            let gate = match clamp {
                Clamp::BeforeActivation => gate.min(limit).apply(Unary::Silu),
                Clamp::AfterActivation => gate.apply(Unary::Silu).min(limit),
            };
            gate * up.min(limit).max(-limit)
        })
    }

    /// This layer's limit for the routed experts, or for the shared expert and a dense block.
    fn swiglu_limit(&self, moe: MoeConfig, stack: Stack) -> Result<Option<(Clamp, f32)>> {
        let Some(clamp) = moe.clamp else {
            return Ok(None);
        };
        let routed = self.source.in_layer("swiglu_clamp_exp")?;
        let shared = self.source.in_layer("swiglu_clamp_shexp")?;
        let limit = match stack {
            // The families that clamp first have one limit, which older files give only once.
            Stack::Single => shared.or(routed.filter(|_| clamp == Clamp::BeforeActivation)),
            _ => routed,
        };
        Ok(limit
            .filter(|&limit| limit > 0.0)
            .map(|limit| (clamp, limit)))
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
            let y = self.unit(x, "_exps", stack, moe)?;
            self.map(y * weights)?
        };
        Ok(self.graph.add(Sum {
            x: y,
            rows: top,
            epilogue: Epilogue::default(),
        })?)
    }

    fn route(&mut self, logits: Value, moe: MoeConfig) -> Result<Route> {
        // In DeepSeek V4's first layers, a table gives the experts of each token.
        let given = self
            .has("ffn_gate_tid2eid")
            .then(|| self.embedding("ffn_gate_tid2eid", Input::Tokens));
        let (given, source) = (given.transpose()?, &self.source);
        let (gating, normalize) = match source.count_or("expert_gating_func", 0)? {
            0 => (moe.gating, moe.normalize),
            1 => (Gating::Softmax, moe.normalize),
            2 => (Gating::Sigmoid, moe.normalize),
            // This is a softmax over only the chosen logits, which equals a normalised full
            // softmax.
            3 => (Gating::Softmax, true),
            4 => (Gating::SqrtSoftplus, moe.normalize),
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
            groups: (groups.count > 1 && given.is_none()).then_some(groups),
            normalize: source.get("expert_weights_norm")?.unwrap_or(normalize),
            bias: self
                .optional_param("exp_probs_b.bias")?
                .filter(|_| given.is_none()),
            given,
        })
    }

    /// The expert that every token uses, if there is one. Qwen's has a gate of its own.
    fn shared_expert(&mut self, x: Value, moe: MoeConfig) -> Result<Option<Value>> {
        if !self.has("ffn_down_shexp") {
            return Ok(None);
        }
        let has_gate = self.has("ffn_gate_inp_shexp");
        let gate = has_gate.then(|| self.linear(x, "ffn_gate_inp_shexp"));
        let y = self.unit(x, "_shexp", Stack::Single, moe)?;
        let gated = |gate: Value| self.map(y * gate.apply(Unary::Sigmoid));
        gate.transpose()?.map_or(Ok(y), gated).map(Some)
    }
}
