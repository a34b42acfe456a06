//! Multi-head latent attention (DeepSeek-AI, 2024).
//!
//! Every head's key and value is a projection of one small latent vector, and the heads share the
//! rotated part of their keys. Moving those projections to the queries and the outputs lets the
//! cache hold only the latent vector and that part.

use kiln_base::Result;
use kiln_ir::{NormKind, Normalize, Stack, Value, Window};

use super::Rotary;
use crate::models::net::Net;

/// The two inner norms have this epsilon, whatever the model's is.
const LATENT_EPS: f32 = 1e-6;

impl Net<'_> {
    pub fn latent_attention(&mut self, x: Value) -> Result<Value> {
        let source = &self.source;
        // Older files have the key and value projections in one tensor, and plainer names for the
        // sizes of a head.
        let is_absorbed = source.optional_count("attention.key_length_mla")?.is_some();
        let suffix = if is_absorbed { "_mla" } else { "" };
        let key_dim = source.count(&format!("attention.key_length{suffix}"))?;
        let value_dim = source.count(&format!("attention.value_length{suffix}"))?;
        let heads = source.count("attention.head_count")?;
        let rank = source.count("attention.kv_lora_rank")?;
        let turning = source.count("rope.dimension_count")?;
        let Some(still) = key_dim.checked_sub(turning) else {
            return Err(source.bad_key("rope.dimension_count", "does not fit the heads"));
        };

        // YaRN's temperature applies to the whole score here, and not only to its rotated part.
        let strength = source.number("rope.scaling.yarn_log_multiplier")?;
        let factor = source.number("rope.scaling.factor")?.unwrap_or(1.0);
        let sharpening = 1.0 + strength.unwrap_or(0.0) * factor.max(1.0).ln();
        let scale = sharpening * sharpening / (key_dim as f32).sqrt();
        let rotary = Rotary {
            amplifies: strength.is_none(),
            ..Rotary::ADJACENT
        };
        let rotation = Some(self.rotation(rotary, turning, false)?);

        let [latent, k_turning] = self.split("attn_kv_a_mqa", [rank, turning], 1)?;
        let latent = self.linear(x, latent)?;
        let latent = self.latent_norm(latent, "attn_kv_a_norm")?;
        let k_turning = self.linear(x, k_turning)?;
        let k_turning = self.rotated(k_turning, rotation)?;

        let (q, name) = if self.has("attn_q_a") {
            let q = self.linear(x, "attn_q_a")?;
            (self.latent_norm(q, "attn_q_a_norm")?, "attn_q_b")
        } else {
            (x, "attn_q")
        };
        let [q_still, q_turning] = self.split(name, [still, turning], heads)?;
        let temperature = self.temperature()?;
        let q_still = self.linear(q, q_still)?;
        let q_still = self.tempered(q_still, temperature)?;
        let q_turning = self.linear(q, q_turning)?;
        let q_turning = self.tempered(q_turning, temperature)?;
        let q_turning = self.rotated(q_turning, rotation)?;

        let mixed = if is_absorbed {
            self.source.skip(&["attn_kv_b"]);
            let q_latent = self.product(q_still, "attn_k_b".into(), Stack::Heads)?;
            let q = self.concat(q_latent, q_turning, heads)?;
            let entry = self.concat(latent, k_turning, 1)?;
            let cache = self.graph.cached(entry, 1, Window::All)?;
            let mixed = self.attend(q, [cache, cache], rank, scale)?;
            self.product(mixed, "attn_v_b".into(), Stack::Heads)?
        } else {
            // Absorbing needs the key projection transposed, which a quantised weight cannot be.
            self.source.skip(&["attn_k_b", "attn_v_b"]);
            let [k_still, v] = self.split("attn_kv_b", [still, value_dim], heads)?;
            let (k_still, v) = (self.linear(latent, k_still)?, self.linear(latent, v)?);
            let k_turning = self.repeat(k_turning, heads)?;
            let k = self.concat(k_still, k_turning, heads)?;
            let q = self.concat(q_still, q_turning, heads)?;
            let keys = self.graph.cached(k, heads, Window::All)?;
            let values = self.graph.cached(v, heads, Window::All)?;
            self.attend(q, [keys, values], value_dim, scale)?
        };
        self.linear(mixed, "attn_output")
    }

    fn latent_norm(&mut self, x: Value, name: &str) -> Result<Value> {
        let (eps, plain) = (LATENT_EPS, self.plain_norm(NormKind::Rms)?);
        self.norm(x, name, Normalize { eps, ..plain })
    }

    /// `times` copies of each row side by side, made by doubling.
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
