//! Self-attention with grouped queries.

use kiln_base::Result;
use kiln_ir::{Attention, Expr, Input, NormKind, Normalize, Rope, Rotation, Unary, Value, Window};

use super::Rotary;
use super::linear::Linear;
use crate::models::net::Net;

/// What sets one layer's attention apart. Sizes, biases, sinks, clamps and caps come from the file.
#[derive(Clone, Copy, Default)]
pub struct SelfAttention {
    pub rotary: Option<Rotary>,
    pub window: Window,
    pub qk_norm: QkNorm,
    /// Of the scores; by default, one over the root of a head's size.
    pub scale: Option<f32>,
    pub temperature: Option<Temperature>,
    /// Each query is followed by a gate for its head's output.
    pub gated: bool,
    /// Values are normalised, and without a weight of their own they are the raw keys.
    pub normed_values: bool,
}

#[derive(Clone, Copy, Default)]
pub enum QkNorm {
    #[default]
    None,
    /// Each head alone.
    Heads(NormKind),
    /// Each head alone, by its RMS and with no gain.
    Unweighted,
    /// All heads together, by their RMS.
    Whole,
}

/// Sharpens attention late in a text: a query is multiplied by
/// `1 + strength * ln(1 + floor((position + offset) / period))`.
#[derive(Clone, Copy)]
pub struct Temperature {
    pub strength: f32,
    pub period: usize,
    pub offset: f32,
}

#[derive(Clone, Copy)]
struct Heads {
    queries: usize,
    keys: usize,
    key_dim: usize,
    value_dim: usize,
}

impl SelfAttention {
    pub fn with(rotary: Rotary) -> Self {
        Self {
            rotary: Some(rotary),
            ..Self::default()
        }
    }
}

impl Net<'_> {
    /// This layer's sliding window. Unless the keys say otherwise it has `size` positions, and every
    /// `global_period`th layer has none. For either number, 0 means that there is no such thing.
    pub fn window(&self, size: usize, global_period: usize) -> Result<Window> {
        let size = self.source.count_or("attention.sliding_window", size)?;
        let is_local = (self.source).pattern("attention.sliding_window_pattern", global_period)?;
        Ok(match is_local && size > 0 {
            true => Window::Sliding(size),
            false => Window::All,
        })
    }

    pub fn attention(&mut self, x: Value, how: SelfAttention) -> Result<Value> {
        let is_local = how.window != Window::All;
        let heads = self.heads(x, is_local)?;
        let shared = self.shared_caches(how.window)?;
        let [mut q, k, v] = self.qkv(heads, how, shared.is_some())?;
        let rotation = (how.rotary).map(|rotary| self.rotation(rotary, heads.key_dim, is_local));
        let rotation = rotation.transpose()?;

        let mut gate = None;
        if how.gated {
            let [queries, gates] = Linear::parts(q.name, [heads.key_dim; 2], heads.queries);
            (q, gate) = (queries, Some(self.linear(x, gates)?));
        }
        let q = self.clamped(x, q)?;
        let q = self.qk_norm(q, "attn_q_norm", how.qk_norm, heads.key_dim)?;
        let q = self.tempered(q, how.temperature)?;
        let q = self.rotated(q, rotation)?;

        let [keys, values] = match shared {
            Some(caches) => caches,
            None => {
                let (k, mut v) = (self.clamped(x, k)?, self.clamped(x, v)?);
                let k = self.qk_norm(k, "attn_k_norm", how.qk_norm, heads.key_dim)?;
                let k = self.rotated(k, rotation)?;
                if how.normed_values {
                    v = self.unit_heads(v, heads.value_dim)?;
                }
                let keys = self.graph.cached(k, heads.keys, how.window)?;
                [keys, self.graph.cached(v, heads.keys, how.window)?]
            }
        };
        self.caches.insert(how.window, [keys, values]);

        let scale = how.scale.unwrap_or((heads.key_dim as f32).sqrt().recip());
        let mut mixed = self.attend(q, [keys, values], heads.value_dim, scale)?;
        if let Some(gate) = gate {
            self.check_same_width(mixed, gate)?;
            mixed = self.map(mixed * gate.apply(Unary::Sigmoid))?;
        }
        self.linear(mixed, "attn_output")
    }

    /// Attention proper. The file can replace `scale`.
    pub(super) fn attend(
        &mut self,
        q: Value,
        [keys, values]: [Value; 2],
        value_dim: usize,
        scale: f32,
    ) -> Result<Value> {
        let attention = Attention {
            q,
            keys,
            values,
            value_dim,
            scale: self.source.number("attention.scale")?.unwrap_or(scale),
            soft_cap: self.source.number("attn_logit_softcapping")?,
            sinks: self.optional_param("attn_sinks.weight")?,
            bidirectional: !self.source.is_causal()?,
        };
        Ok(self.graph.add(attention)?)
    }

    /// A size that `KEY_swa` replaces in layers with a window.
    pub(super) fn size_in_layer(&self, key: &str, default: usize, is_local: bool) -> Result<usize> {
        let local = self.source.optional_count(&format!("{key}_swa"))?;
        let global = self.source.optional_count(key)?;
        Ok(local.filter(|_| is_local).or(global).unwrap_or(default))
    }

    fn heads(&self, x: Value, is_local: bool) -> Result<Heads> {
        let queries = self.source.count("attention.head_count")?;
        let keys = self.source.optional_count("attention.head_count_kv")?;
        let even_share = self.width(x) / queries;
        Ok(Heads {
            queries,
            keys: keys.unwrap_or(queries),
            key_dim: self.size_in_layer("attention.key_length", even_share, is_local)?,
            value_dim: self.size_in_layer("attention.value_length", even_share, is_local)?,
        })
    }

    /// The caches of an earlier layer, if this is one of the last few that have none.
    fn shared_caches(&mut self, window: Window) -> Result<Option<[Value; 2]>> {
        let key = "attention.shared_kv_layers";
        if self.layer() + self.source.count_or(key, 0)? < self.source.layers()? {
            return Ok(None);
        }
        self.source.skip(&["attn_k", "attn_k_norm", "attn_v"]);
        let missing = || self.source.bad_key(key, "leaves no cache to share");
        Ok(Some(*self.caches.get(&window).ok_or_else(missing)?))
    }

    /// The three projections, whether the file has them apart or in one tensor.
    fn qkv(
        &mut self,
        heads: Heads,
        how: SelfAttention,
        only_queries: bool,
    ) -> Result<[Linear<'static>; 3]> {
        let rows = [
            heads.queries * heads.key_dim * if how.gated { 2 } else { 1 },
            heads.keys * heads.key_dim,
            heads.keys * heads.value_dim,
        ];
        if self.has("attn_qkv") {
            return self.split("attn_qkv", rows, 1);
        }
        let mut names = ["attn_q", "attn_k", "attn_v"];
        if how.normed_values && !self.has("attn_v") {
            names[2] = "attn_k";
        }
        let needed = if only_queries { 1 } else { 3 };
        for (name, rows) in names.into_iter().zip(rows).take(needed) {
            self.check_rows(name, rows)?;
        }
        Ok(names.map(Linear::from))
    }

    fn clamped(&mut self, x: Value, linear: Linear) -> Result<Value> {
        let y = self.linear(x, linear)?;
        match self.source.number("attention.clamp_kqv")? {
            Some(limit) => self.map(Expr::from(y).min(limit).max(-limit)),
            None => Ok(y),
        }
    }

    fn qk_norm(&mut self, x: Value, name: &str, how: QkNorm, head: usize) -> Result<Value> {
        match how {
            QkNorm::None => Ok(x),
            QkNorm::Heads(kind) => {
                let (group, whole) = (Some(head), self.plain_norm(kind)?);
                self.norm(x, name, Normalize { group, ..whole })
            }
            QkNorm::Unweighted => self.unit_heads(x, head),
            QkNorm::Whole => self.rms_norm(x, name),
        }
    }

    fn unit_heads(&mut self, x: Value, head: usize) -> Result<Value> {
        let (group, whole) = (Some(head), self.plain_norm(NormKind::Rms)?);
        Ok(self.graph.norm(x, Normalize { group, ..whole })?)
    }

    /// The temperature that the keys ask for, as Mistral's later models have it.
    pub fn temperature(&self) -> Result<Option<Temperature>> {
        let period = self.source.optional_count("attention.temperature_length")?;
        let period = period.map_or_else(|| self.original_context(), Ok)?;
        let strength = self.source.number("attention.temperature_scale")?;
        Ok(strength.map(|strength| Temperature {
            strength,
            period,
            offset: 0.0,
        }))
    }

    pub(super) fn tempered(&mut self, q: Value, by: Option<Temperature>) -> Result<Value> {
        let Some(by) = by else { return Ok(q) };
        let position = self.graph.add(Input::FloatPositions)?;
        // The half keeps the floor right where a GPU's division is a little off.
        let periods = ((position + (by.offset + 0.5)) / by.period as f32).apply(Unary::Floor);
        self.map(q * ((periods + 1.0).apply(Unary::Log) * by.strength + 1.0))
    }

    pub(super) fn rotated(&mut self, x: Value, by: Option<Rotation>) -> Result<Value> {
        Ok(by.map_or(Ok(x), |by| self.graph.add(Rope { x, by }))?)
    }
}
