//! The frequencies of rotary position embeddings (Su et al., 2021), and the ways to stretch them.

use std::f64::consts::TAU;

use kiln_ir::{Angles, Value};

use super::net::Net;
use crate::error::{Error, Result, quoted};

impl Net<'_> {
    /// The angles for heads of `head` numbers.
    pub fn angles(&mut self, head: usize) -> Result<Value> {
        let source = &self.source;
        let dims = source
            .optional_count("rope.dimension_count")?
            .unwrap_or(head);
        if dims > head || !dims.is_multiple_of(2) {
            return Err(source.bad_key("rope.dimension_count", "does not fit the heads"));
        }
        let number = |key, default| source.get::<f32>(key).map(|x| x.map_or(default, f64::from));
        let base = number("rope.freq_base", 10_000.0)?;
        let factor = number("rope.scaling.factor", number("rope.scale_linear", 0.0)?)?;
        let factor = if factor == 0.0 { 1.0 } else { factor };
        let mut magnitude = number("rope.scaling.attn_factor", 1.0)?;

        // Pairs up to `ramp.0` keep their frequency, and those from `ramp.1` on are fully slowed.
        let ramp = match source.get("rope.scaling.type")?.unwrap_or("linear") {
            "none" => (f64::MAX / 2.0, f64::MAX),
            "linear" => (-1.0, 0.0),
            // YaRN (Peng et al., 2023).
            "yarn" => {
                let trained = source.count("context_length")?;
                let original = source.optional_count("rope.scaling.original_context_length")?;
                let pair_turning = |turns: f64| {
                    let wavelength = original.unwrap_or(trained) as f64 / turns;
                    (dims / 2) as f64 * (wavelength / TAU).log(base)
                };
                let mut fast = pair_turning(number("rope.scaling.yarn_beta_fast", 32.0)?);
                let mut slow = pair_turning(number("rope.scaling.yarn_beta_slow", 1.0)?);
                if source.get("rope.scaling.yarn_truncate")?.unwrap_or(true) {
                    (fast, slow) = (fast.floor(), slow.ceil());
                }
                magnitude *= 1.0 + 0.1 * factor.max(1.0).ln();
                (fast.max(0.0), slow.min(dims as f64 - 1.0))
            }
            other => {
                return Err(Error::Unsupported(format!(
                    "the RoPE scaling {} is not supported; use another model",
                    quoted(other)
                )));
            }
        };
        let frequency = |pair: usize| {
            let slowed = ((pair as f64 - ramp.0) / (ramp.1 - ramp.0).max(1e-3)).clamp(0.0, 1.0);
            let plain = base.powf(-2.0 * pair as f64 / dims as f64);
            (plain * (1.0 - slowed + slowed / factor)) as f32
        };
        let angles = Angles {
            frequencies: (0..dims / 2).map(frequency).collect(),
            magnitude: magnitude as f32,
            divisors: self.optional_param("rope_freqs.weight")?,
            long: None,
        };
        Ok(self.graph.add(angles)?)
    }
}
