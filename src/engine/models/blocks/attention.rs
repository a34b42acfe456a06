//! Self-attention, with grouped-query attention (GQA) and a KV cache.

use kiln_base::Result;
use kiln_ir::{Attention, Expr, Input, NormKind, Normalize, Rope, Rotation, Unary, Value, Window};

use super::linear::Linear;
use super::{BuildIndexer, IndexerInput, Rotary};
use crate::models::net::Net;

/// The options of one layer's attention that a family sets. Sizes, biases, sinks, clamps and soft
/// caps come from the file.
#[derive(Clone, Copy, Default)]
pub struct SelfAttention {
    pub rotary: Option<Rotary>,
    pub window: Window,
    pub qk_norm: QkNorm,
    /// Whether the QK norm follows RoPE.
    pub norms_after_rope: bool,
    /// ALiBi's maximum bias.
    pub alibi: Option<f32>,
    pub relative_bias: Option<Value>,
    pub indexer: Option<BuildIndexer>,
    /// The softmax scale. The default is one over the square root of the head dimension.
    pub scale: Option<f32>,
    pub temperature: Option<Temperature>,
    /// Whether each head's query is followed in the projection by a gate for that head's output.
    pub gated: bool,
    /// The activation of `attn_gate`, which gates each head or each number of the output.
    pub output_gate: Option<Unary>,
    /// Whether values are RMS-normalised. If they then have no projection of their own, they come
    /// from that of the keys.
    pub normed_values: bool,
    /// Whether the tokens of a picture attend to each other both ways.
    pub spans: bool,
}

/// The norm that is applied to queries and keys.
#[derive(Clone, Copy, Default)]
pub enum QkNorm {
    #[default]
    None,
    /// Each head is normalised separately.
    Heads(NormKind),
    /// Each head is RMS-normalised separately, with no gain.
    Unweighted,
    /// All heads are normalised together.
    Whole(NormKind),
}

/// Attention temperature tuning, which sharpens attention at late positions. A query is multiplied
/// by `1 + strength * ln(1 + floor((position + offset) / period))`.
#[derive(Clone, Copy)]
pub struct Temperature {
    pub strength: f32,
    pub period: usize,
    pub offset: f32,
}

#[derive(Clone, Copy)]
struct HeadShape {
    query_heads: usize,
    kv_heads: usize,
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

    /// With Qwen 3's RMS norm of each head of the queries and keys.
    pub fn with_qk_norm(rotary: Rotary) -> Self {
        Self {
            qk_norm: QkNorm::Heads(NormKind::Rms),
            ..Self::with(rotary)
        }
    }
}

impl Net<'_> {
    /// This layer's sliding window. Unless the metadata says otherwise it has `size` positions, and
    /// every `global_period`th layer attends globally. A `size` of 0 means no window, and a
    /// `global_period` of 0 no global layers.
    pub fn window(&self, size: usize, global_period: usize) -> Result<Window> {
        self.window_from(size, global_period, 1)
    }

    /// Like [`Self::window`], but a period starts with its global layer.
    pub fn window_after_global(&self, size: usize, global_period: usize) -> Result<Window> {
        self.window_from(size, global_period, 0)
    }

    fn window_from(&self, size: usize, global_period: usize, first: usize) -> Result<Window> {
        let size = self.source.count_or("attention.sliding_window", size)?;
        let key = "attention.sliding_window_pattern";
        let is_local = self.source.pattern_from(key, global_period, first)?;
        Ok(match is_local && size > 0 {
            true => Window::Sliding(size),
            false => Window::All,
        })
    }

    /// Returns `kind` if this layer has the tensors of a QK norm.
    pub fn if_qk_norm(&self, kind: QkNorm) -> QkNorm {
        match self.has("attn_q_norm") {
            true => kind,
            false => QkNorm::None,
        }
    }

    pub fn attention(&mut self, x: Value, config: SelfAttention) -> Result<Value> {
        let is_local = config.window != Window::All;
        let heads = self.heads(x, is_local)?;
        let shared = self.shared_caches(config.window)?;
        let [mut q, k, v] = self.qkv(heads, config, shared.is_some())?;
        let rotation = (config.rotary).map(|rotary| self.rotation(rotary, heads.key_dim, is_local));
        let rotation = rotation.transpose()?;

        let mut gate = None;
        if config.gated {
            let [queries, gates] = Linear::parts(q.name, [heads.key_dim; 2], heads.query_heads);
            (q, gate) = (queries, Some(self.linear(x, gates)?));
        }
        let q = self.clamped_linear(x, q)?;
        let (before_norm, after_norm) = match config.norms_after_rope {
            true => (rotation, None),
            false => (None, rotation),
        };
        let q = self.apply_rope(q, before_norm)?;
        let q = self.qk_norm(q, "attn_q_norm", config.qk_norm, heads.key_dim)?;
        let q = self.apply_temperature(q, config.temperature)?;
        let q = self.apply_rope(q, after_norm)?;

        let [keys, values] = match shared {
            Some(caches) => caches,
            None => {
                let (k, mut v) = (self.clamped_linear(x, k)?, self.clamped_linear(x, v)?);
                let k = self.apply_rope(k, before_norm)?;
                let k = self.qk_norm(k, "attn_k_norm", config.qk_norm, heads.key_dim)?;
                let k = self.apply_rope(k, after_norm)?;
                if config.normed_values {
                    v = self.rms_norm_heads(v, heads.value_dim)?;
                }
                let keys = self.graph.cached(k, heads.kv_heads, config.window)?;
                [keys, self.graph.cached(v, heads.kv_heads, config.window)?]
            }
        };
        self.caches.insert(config.window, [keys, values]);

        let scale = config
            .scale
            .unwrap_or((heads.key_dim as f32).sqrt().recip());
        let mut attention = self.attend(q, [keys, values], heads.value_dim, scale)?;
        if config.spans && !attention.bidirectional {
            attention.spans = Some(self.graph.add(Input::Spans)?);
        }
        (attention.alibi, attention.relative_bias) = (config.alibi, config.relative_bias);
        let input = IndexerInput {
            x,
            query_input: x,
            rotation,
        };
        let picks = config
            .indexer
            .map_or(Ok(None), |build| build(self, input))?;
        let mut attended = self.add_attention(attention, picks)?;
        if let Some(gate) = gate {
            self.check_same_width(attended, gate)?;
            attended = self.map(attended * gate.apply(Unary::Sigmoid))?;
        }
        if let Some(activation) = config.output_gate {
            attended = self.gate_output(x, attended, heads.query_heads, activation)?;
        }
        if self.has("attn_sub_norm") {
            attended = self.rms_norm(attended, "attn_sub_norm")?;
        }
        self.linear(attended, "attn_output")
    }

    /// Multiplies attention's output by `attn_gate` of its input `x`, through `activation`.
    pub(super) fn gate_output(
        &mut self,
        x: Value,
        attended: Value,
        heads: usize,
        activation: Unary,
    ) -> Result<Value> {
        let gate = self.linear(x, "attn_gate")?;
        if self.width(gate) != heads {
            self.check_same_width(attended, gate)?;
            return self.map(attended * gate.apply(activation));
        }
        // As a map of its own, the activation is computed once for each head.
        let gate = self.map(gate.apply(activation))?;
        self.map(attended * gate)
    }

    /// Describes scaled dot-product attention over the caches. The metadata can override `scale`.
    pub fn attend(
        &mut self,
        q: Value,
        [keys, values]: [Value; 2],
        value_dim: usize,
        scale: f32,
    ) -> Result<Attention> {
        Ok(Attention {
            q,
            keys,
            values,
            value_dim,
            scale: self.source.number("attention.scale")?.unwrap_or(scale),
            soft_cap: self.source.number("attn_logit_softcapping")?,
            sinks: self.optional_param("attn_sinks.weight")?,
            bidirectional: !self.source.is_causal()?,
            spans: None,
            alibi: None,
            relative_bias: None,
        })
    }

    /// Reads the size at `key`, which `KEY_swa` overrides in layers with a sliding window.
    pub(super) fn size_in_layer(&self, key: &str, default: usize, is_local: bool) -> Result<usize> {
        let local = self.source.optional_count(&format!("{key}_swa"))?;
        let global = self.source.optional_count(key)?;
        Ok(local.filter(|_| is_local).or(global).unwrap_or(default))
    }

    fn heads(&self, x: Value, is_local: bool) -> Result<HeadShape> {
        let queries = self.source.count("attention.head_count")?;
        let keys = self.source.optional_count("attention.head_count_kv")?;
        let default_dim = self.width(x) / queries;
        Ok(HeadShape {
            query_heads: queries,
            kv_heads: keys.unwrap_or(queries),
            key_dim: self.size_in_layer("attention.key_length", default_dim, is_local)?,
            value_dim: self.size_in_layer("attention.value_length", default_dim, is_local)?,
        })
    }

    /// Returns the KV caches of an earlier layer, if this is one of the last layers, which have
    /// none of their own.
    fn shared_caches(&mut self, window: Window) -> Result<Option<[Value; 2]>> {
        let key = "attention.shared_kv_layers";
        // Gemma 3n's files may have it as a float.
        let shared = self.source.get::<f32>(key)?.unwrap_or(0.0);
        if shared < 0.0 || shared.fract() != 0.0 {
            return Err(self.source.bad_key(key, "is not a count"));
        } else if shared == 0.0 || self.layer() as f32 + shared < self.source.layers()? as f32 {
            return Ok(None);
        }
        self.source.skip(&["attn_k", "attn_k_norm", "attn_v"]);
        let missing = || self.source.bad_key(key, "leaves no cache to share");
        Ok(Some(*self.caches.get(&window).ok_or_else(missing)?))
    }

    /// The Q, K and V projections, whether the file has them as three tensors or fused in one.
    fn qkv(
        &mut self,
        heads: HeadShape,
        config: SelfAttention,
        only_queries: bool,
    ) -> Result<[Linear<'static>; 3]> {
        let rows = [
            heads.query_heads * heads.key_dim * if config.gated { 2 } else { 1 },
            heads.kv_heads * heads.key_dim,
            heads.kv_heads * heads.value_dim,
        ];
        if self.has("attn_qkv") {
            return self.split("attn_qkv", rows, 1);
        }
        let mut names = ["attn_q", "attn_k", "attn_v"];
        if config.normed_values && !self.has("attn_v") {
            names[2] = "attn_k";
        }
        let needed = if only_queries { 1 } else { 3 };
        for (name, rows) in names.into_iter().zip(rows).take(needed) {
            self.check_rows(name, rows)?;
        }
        Ok(names.map(Linear::from))
    }

    fn clamped_linear(&mut self, x: Value, linear: Linear) -> Result<Value> {
        let y = self.linear(x, linear)?;
        match self.source.number("attention.clamp_kqv")? {
            Some(limit) => self.map(Expr::from(y).min(limit).max(-limit)),
            None => Ok(y),
        }
    }

    fn qk_norm(&mut self, x: Value, name: &str, config: QkNorm, head: usize) -> Result<Value> {
        match config {
            QkNorm::None => Ok(x),
            QkNorm::Heads(kind) => {
                let (group, whole) = (Some(head), self.plain_norm(kind)?);
                self.norm(x, name, Normalize { group, ..whole })
            }
            QkNorm::Unweighted => self.rms_norm_heads(x, head),
            QkNorm::Whole(kind) => self.norm(x, name, self.plain_norm(kind)?),
        }
    }

    pub fn rms_norm_heads(&mut self, x: Value, head: usize) -> Result<Value> {
        let (group, whole) = (Some(head), self.plain_norm(NormKind::Rms)?);
        Ok(self.graph.norm(x, Normalize { group, ..whole })?)
    }

    /// The attention temperature that the metadata specifies, as in Mistral's later models.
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

    pub(super) fn apply_temperature(&mut self, q: Value, by: Option<Temperature>) -> Result<Value> {
        let Some(by) = by else { return Ok(q) };
        let position = self.graph.add(Input::FloatPositions)?;
        // Adding a half keeps the floor right where a GPU's division is slightly inexact.
        let periods = ((position + (by.offset + 0.5)) / by.period as f32).apply(Unary::Floor);
        self.map(q * ((periods + 1.0).apply(Unary::Log) * by.strength + 1.0))
    }

    pub fn apply_rope(&mut self, x: Value, by: Option<Rotation>) -> Result<Value> {
        Ok(by.map_or(Ok(x), |by| self.graph.add(Rope { x, by }))?)
    }
}
