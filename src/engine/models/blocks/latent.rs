//! Multi-head latent attention, or MLA (DeepSeek-AI, 2024).
//!
//! Every head's key and value is a projection of one small latent vector, and the heads share the
//! RoPE part of their keys. Absorbing those projections into the queries and the outputs lets the
//! KV cache hold only the latent vector and that part.

use kiln_base::Result;
use kiln_ir::{NormKind, Normalize, Stack, Value, Window};

use super::Rotary;
use crate::models::net::Net;

/// The two inner norms have this epsilon, whatever the model's is.
const LATENT_EPS: f32 = 1e-6;

impl Net<'_> {
    pub fn latent_attention(&mut self, x: Value) -> Result<Value> {
        let source = &self.source;
        // Older files have the key and value projections in one tensor, and name the head
        // dimensions without the `_mla` suffix.
        let is_absorbed = source.optional_count("attention.key_length_mla")?.is_some();
        let suffix = if is_absorbed { "_mla" } else { "" };
        let key_dim = source.count(&format!("attention.key_length{suffix}"))?;
        let value_dim = source.count(&format!("attention.value_length{suffix}"))?;
        let heads = source.count("attention.head_count")?;
        let rank = source.count("attention.kv_lora_rank")?;
        let rope_dim = source.count("rope.dimension_count")?;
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
        let rotation = Some(self.rotation(rotary, rope_dim, false)?);

        let [latent, k_rope] = self.split("attn_kv_a_mqa", [rank, rope_dim], 1)?;
        let latent = self.linear(x, latent)?;
        let latent = self.latent_norm(latent, "attn_kv_a_norm")?;
        let k_rope = self.linear(x, k_rope)?;
        let k_rope = self.apply_rope(k_rope, rotation)?;

        let (q, name) = if self.has("attn_q_a") {
            let q = self.linear(x, "attn_q_a")?;
            (self.latent_norm(q, "attn_q_a_norm")?, "attn_q_b")
        } else {
            (x, "attn_q")
        };
        let [q_nope, q_rope] = self.split(name, [nope_dim, rope_dim], heads)?;
        let temperature = self.temperature()?;
        let q_nope = self.linear(q, q_nope)?;
        let q_nope = self.apply_temperature(q_nope, temperature)?;
        let q_rope = self.linear(q, q_rope)?;
        let q_rope = self.apply_temperature(q_rope, temperature)?;
        let q_rope = self.apply_rope(q_rope, rotation)?;

        let attended = if is_absorbed {
            self.source.skip(&["attn_kv_b"]);
            let q_latent = self.matmul(q_nope, "attn_k_b".into(), Stack::Heads)?;
            let q = self.concat(q_latent, q_rope, heads)?;
            let entry = self.concat(latent, k_rope, 1)?;
            let cache = self.graph.cached(entry, 1, Window::All)?;
            let attention = self.attend(q, [cache, cache], rank, scale)?;
            let attended = self.graph.add(attention)?;
            self.matmul(attended, "attn_v_b".into(), Stack::Heads)?
        } else {
            // Absorbing needs the key projection transposed, which a quantised weight cannot be.
            self.source.skip(&["attn_k_b", "attn_v_b"]);
            let [k_nope, v] = self.split("attn_kv_b", [nope_dim, value_dim], heads)?;
            let (k_nope, v) = (self.linear(latent, k_nope)?, self.linear(latent, v)?);
            let k_rope = self.repeat(k_rope, heads)?;
            let k = self.concat(k_nope, k_rope, heads)?;
            let q = self.concat(q_nope, q_rope, heads)?;
            let keys = self.graph.cached(k, heads, Window::All)?;
            let values = self.graph.cached(v, heads, Window::All)?;
            let attention = self.attend(q, [keys, values], value_dim, scale)?;
            self.graph.add(attention)?
        };
        self.linear(attended, "attn_output")
    }

    fn latent_norm(&mut self, x: Value, name: &str) -> Result<Value> {
        let (eps, plain) = (LATENT_EPS, self.plain_norm(NormKind::Rms)?);
        self.norm(x, name, Normalize { eps, ..plain })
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
