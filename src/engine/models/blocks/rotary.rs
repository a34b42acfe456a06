//! Rotary position embeddings (RoPE; Su et al., 2021), and the ways to scale them for long
//! contexts.

use std::f64::consts::TAU;

use kiln_base::{Error, Result, quoted};
use kiln_ir::{Angles, LongContext, Pairs, Param, Rotation};

use crate::models::net::Net;

/// A family's RoPE settings, for whatever the metadata does not say.
#[derive(Clone, Copy)]
pub struct Rotary {
    pub pairs: Pairs,
    pub base: f32,
    /// The key that overrides `base`.
    pub base_key: &'static str,
    /// The frequency base in sliding-window layers. By default it is that of the other layers.
    pub local_base: Option<f32>,
    /// The kind of scaling in a file that gives a factor and no kind.
    pub scaling: &'static str,
    /// Whether scaling for long contexts also applies to sliding-window layers.
    pub scales_local: bool,
    /// Whether the ends of YaRN's ramp are rounded to whole pairs.
    pub truncates_yarn: bool,
    /// Whether YaRN's temperature is in the angles, and not left to the attention's scale.
    pub amplifies: bool,
    /// Whether M-RoPE's axes are interleaved among the pairs, instead of each having one contiguous
    /// section.
    pub interleaves_axes: bool,
    /// Whether layers without a window rotate only half as many dimensions as the metadata says.
    pub halves_global_dims: bool,
}

/// How the frequencies are scaled down for a context longer than the one first trained for.
struct Scaling {
    factor: f64,
    /// Pairs up to the first index keep their frequency, and those from the second on are divided
    /// by the whole factor.
    ramp: [f64; 2],
    /// The share of their frequency that those first pairs do keep.
    extrapolation: f64,
    magnitude: f64,
}

impl Rotary {
    /// The most rotated dimensions. It is more than any head has, and small enough to allocate on
    /// the word of an untrusted key.
    pub const MAX_DIMS: usize = 1024;

    /// Rotates adjacent elements, as in the paper and in GGUF's Llama.
    pub const ADJACENT: Self = Self {
        pairs: Pairs::Adjacent,
        base: 10_000.0,
        base_key: "rope.freq_base",
        local_base: None,
        scaling: "linear",
        scales_local: true,
        truncates_yarn: true,
        amplifies: true,
        interleaves_axes: false,
        halves_global_dims: false,
    };

    /// Pairs each element with one in the other half, as in GPT-NeoX.
    pub const HALVES: Self = Self {
        pairs: Pairs::Halves,
        ..Self::ADJACENT
    };

    /// Like [`Self::HALVES`], but sliding-window layers are never scaled.
    pub const SCALED_IF_GLOBAL: Self = Self {
        scales_local: false,
        ..Self::HALVES
    };

    /// Interleaved M-RoPE, as in Qwen3-VL and Qwen3.5.
    pub const INTERLEAVED_AXES: Self = Self {
        interleaves_axes: true,
        ..Self::HALVES
    };
}

impl Scaling {
    const NONE: Self = Self {
        factor: 1.0,
        ramp: [-1.0, 0.0],
        extrapolation: 1.0,
        magnitude: 1.0,
    };

    fn slowdown(&self, pair: usize) -> f64 {
        let [first, last] = self.ramp;
        let slowed = ((pair as f64 - first) / (last - first).max(1e-3)).clamp(0.0, 1.0);
        let slowed = slowed + (1.0 - slowed) * (1.0 - self.extrapolation);
        1.0 - slowed + slowed / self.factor
    }
}

impl Net<'_> {
    /// Returns the RoPE for heads of size `head`, in a sliding-window layer if `is_local`.
    pub(super) fn rotation(
        &mut self,
        how: Rotary,
        head: usize,
        is_local: bool,
    ) -> Result<Rotation> {
        let angles = self.angles(how, head, is_local)?;
        Ok(Rotation {
            angles: self.graph.add(angles)?,
            head,
            pairs: how.pairs,
        })
    }

    pub fn angles(&mut self, how: Rotary, head: usize, is_local: bool) -> Result<Angles> {
        let is_halved = how.halves_global_dims && !is_local;
        let dims =
            self.size_in_layer("rope.dimension_count", head, is_local)? >> u32::from(is_halved);
        if dims > head.min(Rotary::MAX_DIMS) || !dims.is_multiple_of(2) {
            let fault = "does not fit the heads";
            return Err(self.source.bad_key("rope.dimension_count", fault));
        }
        let axes = self.axes(how, dims / 2)?;
        let base = self.base(how, is_local)?;
        let is_scaled = how.scales_local || !is_local;
        let scaling = self.scaling(how, dims, base)?;
        let scaling = if is_scaled { scaling } else { Scaling::NONE };
        let frequency = |pair| base.powf(-2.0 * pair as f64 / dims as f64) * scaling.slowdown(pair);
        let mut angles = Angles {
            frequencies: (0..dims / 2).map(|pair| frequency(pair) as f32).collect(),
            magnitude: scaling.magnitude as f32,
            divisors: None,
            long: None,
            axes,
            lag: 0,
        };
        if is_scaled && self.has("rope_factors_long") {
            // LongRoPE (Ding et al., 2024).
            angles.divisors = Some(self.param("rope_factors_short.weight")?);
            angles.long = Some(LongContext {
                divisors: self.param("rope_factors_long.weight")?,
                beyond: self.original_context()?,
            });
        } else if is_scaled && self.has("rope_freqs") {
            // The tensor is padded for the layers that rotate most.
            let all = self.vector("rope_freqs.weight")?;
            let width = if is_halved {
                all.width.min(dims / 2)
            } else {
                all.width
            };
            angles.divisors = Some(self.graph.add(Param { width, ..all })?);
        }
        Ok(angles)
    }

    /// The context that the model was trained for before any scaling.
    pub fn original_context(&self) -> Result<usize> {
        self.source.original_context()
    }

    /// M-RoPE (Wang et al., 2024) divides the pairs among time, height and width. Returns the axis
    /// of each pair, or nothing for a model without sections.
    fn axes(&self, how: Rotary, pairs: usize) -> Result<Vec<usize>> {
        let key = "rope.dimension_sections";
        let mut sections: Vec<usize> = self.source.get(key)?.unwrap_or_default();
        if sections.iter().skip(3).any(|&pairs| pairs > 0) {
            return Err(self.source.bad_key(key, "has more than three axes"));
        } else if sections.iter().all(|&pairs| pairs == 0) {
            return Ok(Vec::new());
        }
        sections.resize(3, 0);
        let axis = |pair: usize| match how.interleaves_axes {
            true if pair / 3 < sections[pair % 3] => pair % 3,
            true => 0,
            false if pair < sections[0] => 0,
            false if pair - sections[0] < sections[1] => 1,
            false => 2,
        };
        Ok((0..pairs).map(axis).collect())
    }

    fn base(&self, how: Rotary, is_local: bool) -> Result<f64> {
        let number = |key| self.source.number(key);
        let global = number(how.base_key)?;
        let local = number("rope.freq_base_swa")?;
        let local = local.or(how.local_base).filter(|_| is_local);
        Ok(local.or(global).unwrap_or(how.base).into())
    }

    fn rope_number(&self, key: &str) -> Result<Option<f64>> {
        Ok(self.source.number(&format!("rope.{key}"))?.map(f64::from))
    }

    fn scaling(&self, how: Rotary, dims: usize, base: f64) -> Result<Scaling> {
        let factor = (self.rope_number("scaling.factor")?).or(self.rope_number("scale_linear")?);
        let factor = factor.unwrap_or(1.0);
        let original = self.original_context()?;
        let mut scaling = match self.source.get("rope.scaling.type")?.unwrap_or(how.scaling) {
            "none" | "longrope" => Scaling::NONE,
            "linear" => Scaling {
                factor,
                ..Scaling::NONE
            },
            // YaRN (Peng et al., 2023).
            "yarn" => {
                let pair_turning = |turns: f64| {
                    let wavelength = original as f64 / turns;
                    (dims / 2) as f64 * (wavelength / TAU).log(base)
                };
                let fast = self.rope_number("scaling.yarn_beta_fast")?;
                let slow = self.rope_number("scaling.yarn_beta_slow")?;
                let mut ramp = [fast.unwrap_or(32.0), slow.unwrap_or(1.0)].map(pair_turning);
                let truncates = self.source.get("rope.scaling.yarn_truncate")?;
                if truncates.unwrap_or(how.truncates_yarn) {
                    ramp = [ramp[0].floor(), ramp[1].ceil()];
                }
                Scaling {
                    factor,
                    ramp: [ramp[0].max(0.0), ramp[1].min(dims as f64 - 1.0)],
                    extrapolation: self.yarn_extrapolation()?,
                    magnitude: self.yarn_magnitude(how, factor)?,
                }
            }
            other => {
                return Err(Error::Unsupported(format!(
                    "the RoPE scaling {} is not supported; use another model",
                    quoted(other)
                )));
            }
        };
        // Older OLMo 3 files repeat YaRN's own magnitude here.
        let further = self.rope_number("scaling.attn_factor")?;
        let further = further.filter(|&further| !is_close(further, scaling.magnitude));
        scaling.magnitude *= further.unwrap_or(1.0);
        Ok(scaling)
    }

    fn yarn_extrapolation(&self) -> Result<f64> {
        let key = "rope.scaling.yarn_ext_factor";
        match self.source.get::<f32>(key)?.unwrap_or(1.0) {
            mix if mix > 0.0 && mix <= 1.0 => Ok(mix.into()),
            _ => Err(self.source.bad_key(key, "is not over 0 and up to 1")),
        }
    }

    fn yarn_magnitude(&self, how: Rotary, factor: f64) -> Result<f64> {
        let temperature = |strength: f64| 1.0 + 0.1 * strength * factor.max(1.0).ln();
        let cancelled = self.rope_number("scaling.yarn_log_multiplier")?;
        // As in transformers, `mscale` counts only together with `mscale_all_dim`.
        let applied = cancelled.and(self.rope_number("scaling.mscale")?);
        Ok(match self.rope_number("scaling.yarn_attn_factor")? {
            // The converter also puts a config's `attn_factor` here. DeepSeek-R1-0528-Qwen3 has the
            // inverse of the usual magnitude there, which transformers and llama.cpp both ignore.
            Some(given) if !is_close(given * temperature(1.0), 1.0) => given,
            _ if how.amplifies => {
                temperature(applied.unwrap_or(1.0)) / temperature(cancelled.unwrap_or(0.0))
            }
            _ => 1.0,
        })
    }
}

fn is_close(a: f64, b: f64) -> bool {
    (a / b - 1.0).abs() < 1e-4
}
