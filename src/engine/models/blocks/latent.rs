//! Multi-head latent attention, or MLA (DeepSeek-AI, 2024).
//!
//! Every head's key and value is a projection of one small latent vector, and the heads share the
//! RoPE part of their keys. Absorbing those projections into the queries and the outputs lets the
//! KV cache hold only the latent vector and that part.

use kiln_base::Result;
use kiln_ir::{NormKind, Normalize, Pairs, Stack, Unary, Value, Window};

use super::{BuildIndexer, IndexerInput, Rotary};
use crate::models::net::Net;

/// In most families the two inner norms have this epsilon, whatever the model's is.
const LATENT_EPS: f32 = 1e-6;

/// The options of MLA that a family sets. Sizes, and any gate on its output, come from the file.
#[derive(Clone, Copy)]
pub struct LatentAttention {
    /// The pairs in which RoPE rotates the part of the keys that the heads share, if it does.
    pub pairs: Option<Pairs>,
    /// Whether the inner norms have the model's epsilon.
    pub has_models_eps: bool,
    pub indexer: Option<BuildIndexer>,
}

impl LatentAttention {
    pub const DEEPSEEK: Self = Self {
        pairs: Some(Pairs::Adjacent),
        has_models_eps: false,
        indexer: None,
    };
}

impl Net<'_> {
    /// The mixer of a layer in a hybrid of Kimi's delta attention and MLA.
    pub fn delta_or_latent_attention(
        &mut self,
        x: Value,
        config: LatentAttention,
    ) -> Result<Value> {
        match self.has("ssm_beta") {
            true => self.kimi_delta_attention(x),
            false => self.latent_attention(x, config),
        }
    }

    pub fn latent_attention(&mut self, x: Value, config: LatentAttention) -> Result<Value> {
        let mut norm = self.plain_norm(NormKind::Rms)?;
        if !config.has_models_eps {
            norm = Normalize {
                eps: LATENT_EPS,
                ..norm
            };
        }
        let source = &self.source;
        // Older files have the key and value projections in one tensor, and name the head
        // dimensions without the `_mla` suffix.
        let has_suffix = source.optional_count("attention.key_length_mla")?.is_some();
        let is_absorbed = has_suffix && (self.has("attn_k_b") || !self.has("attn_kv_b"));
        let suffix = if has_suffix { "_mla" } else { "" };
        let key_dim = source.count(&format!("attention.key_length{suffix}"))?;
        let value_dim = source.count(&format!("attention.value_length{suffix}"))?;
        let heads = source.count("attention.head_count")?;
        let rank = source.count("attention.kv_lora_rank")?;
        let rope_dim = match config.pairs {
            Some(_) => source.count("rope.dimension_count")?,
            None => source.count_or("rope.dimension_count", 0)?,
        };
        let Some(nope_dim) = key_dim.checked_sub(rope_dim) else {
            return Err(source.bad_key("rope.dimension_count", "does not fit the heads"));
        };

        // YaRN's `mscale` applies to the whole score here, and not only to its RoPE part.
        let strength = source.number("rope.scaling.yarn_log_multiplier")?;
        let factor = source.number("rope.scaling.factor")?.unwrap_or(1.0);
        let mscale = 1.0 + strength.unwrap_or(0.0) * factor.max(1.0).ln();
        let scale = mscale * mscale / (key_dim as f32).sqrt();
        let rotary = Rotary {
            amplifies: strength.is_none(),
            ..Rotary::ADJACENT
        };
        let rotation =
            (config.pairs).map(|pairs| self.rotation(Rotary { pairs, ..rotary }, rope_dim, false));
        let rotation = rotation.transpose()?;

        let [latent, k_rope] = self.split("attn_kv_a_mqa", [rank, rope_dim], 1)?;
        let latent = self.linear(x, latent)?;
        let latent = self.norm(latent, "attn_kv_a_norm", norm)?;
        let k_rope = (rope_dim > 0).then(|| {
            let k_rope = self.linear(x, k_rope)?;
            self.apply_rope(k_rope, rotation)
        });
        let k_rope = k_rope.transpose()?;

        let (query_input, name) = if self.has("attn_q_a") {
            let q = self.linear(x, "attn_q_a")?;
            (self.norm(q, "attn_q_a_norm", norm)?, "attn_q_b")
        } else {
            (x, "attn_q")
        };
        let [q_nope, q_rope] = self.split(name, [nope_dim, rope_dim], heads)?;
        let temperature = self.temperature()?;
        let q_nope = self.linear(query_input, q_nope)?;
        let q_nope = self.apply_temperature(q_nope, temperature)?;
        let q_rope = (rope_dim > 0).then(|| {
            let q_rope = self.linear(query_input, q_rope)?;
            let q_rope = self.apply_temperature(q_rope, temperature)?;
            self.apply_rope(q_rope, rotation)
        });
        let q_rope = q_rope.transpose()?;
        let input = IndexerInput {
            x,
            query_input,
            rotation,
        };
        let picks = config
            .indexer
            .map_or(Ok(None), |build| build(self, input))?;

        let mut attended = if is_absorbed {
            self.source.skip(&["attn_kv_b"]);
            let q_latent = self.matmul(q_nope, "attn_k_b".into(), Stack::Heads)?;
            let q = self.append(q_latent, q_rope, heads)?;
            let entry = self.append(latent, k_rope, 1)?;
            let cache = self.graph.cached(entry, 1, Window::All)?;
            let attention = self.attend(q, [cache, cache], rank, scale)?;
            let attended = self.add_attention(attention, picks)?;
            self.matmul(attended, "attn_v_b".into(), Stack::Heads)?
        } else {
            // Absorbing needs the key projection transposed, which a quantised weight cannot be.
            self.source.skip(&["attn_k_b", "attn_v_b"]);
            let [k_nope, v] = self.split("attn_kv_b", [nope_dim, value_dim], heads)?;
            let (k_nope, v) = (self.linear(latent, k_nope)?, self.linear(latent, v)?);
            let k_rope = k_rope.map(|k| self.repeat(k, heads)).transpose()?;
            let k = self.append(k_nope, k_rope, heads)?;
            let q = self.append(q_nope, q_rope, heads)?;
            let keys = self.graph.cached(k, heads, Window::All)?;
            let values = self.graph.cached(v, heads, Window::All)?;
            let attention = self.attend(q, [keys, values], value_dim, scale)?;
            self.add_attention(attention, picks)?
        };
        if self.has("attn_gate") {
            attended = self.gate_output(x, attended, heads, Unary::Sigmoid)?;
        }
        self.linear(attended, "attn_output")
    }

    /// Puts the RoPE part, if there is one, after each head of `x`.
    fn append(&mut self, x: Value, rope: Option<Value>, heads: usize) -> Result<Value> {
        rope.map_or(Ok(x), |rope| self.concat(x, rope, heads))
    }

    /// Concatenates `times` copies of each row, by repeated doubling.
    fn repeat(&mut self, x: Value, times: usize) -> Result<Value> {
        if times == 1 {
            return Ok(x);
        }
        let half = self.repeat(x, times / 2)?;
        let even = self.concat(half, half, 1)?;
        match times % 2 {
            0 => Ok(even),
            _ => self.concat(even, x, 1),
        }
    }
}
