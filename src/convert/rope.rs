//! RoPE's base and scaling, from `rope_scaling` or from `rope_parameters`, which replaced it.

use std::f64::consts::TAU;

use super::config::Config;
use crate::error::{Error, Result, quoted};
use crate::gguf::{Metadata, Value};

const DEFAULT_BASE: f32 = 10_000.0;

pub struct Rope {
    base: f32,
    /// GGUF's keys under `rope.scaling`.
    scaling: Vec<(&'static str, Value)>,
    llama3: Option<Llama3>,
}

/// Llama 3.1 slows the long waves by `factor`, keeps the short ones, and blends those between.
struct Llama3 {
    factor: f64,
    context: f64,
    /// The ends of the blend, in turns over the original context.
    low: f64,
    high: f64,
}

impl Rope {
    pub fn read(config: &Config) -> Result<Self> {
        let (old, new) = (
            config.section("rope_scaling")?,
            config.section("rope_parameters")?,
        );
        let mut base = None;
        for place in [Some(config), new.as_ref(), old.as_ref()]
            .into_iter()
            .flatten()
        {
            base = place.positive("rope_theta")?.or(base);
        }
        let mut rope = Self {
            base: base.unwrap_or(DEFAULT_BASE),
            scaling: Vec::new(),
            llama3: None,
        };
        let Some(section) = old.or(new) else {
            return Ok(rope);
        };
        let kind: Option<String> = section.get("rope_type")?.or(section.get("type")?);
        match kind.as_deref().unwrap_or("default") {
            // Dynamic scaling only starts beyond the model's own context length.
            "default" | "dynamic" => {}
            "linear" => {
                let factor = required(&section, "factor")?;
                rope.scaling = vec![("type", "linear".into()), ("factor", factor.into())];
            }
            "yarn" => rope.scaling = yarn(&section, config)?,
            "llama3" => rope.llama3 = Some(Llama3::read(&section, config)?),
            other => {
                return Err(Error::Unsupported(format!(
                    "Kiln cannot convert the RoPE scaling {}; use a GGUF of the model",
                    quoted(other)
                )));
            }
        }
        Ok(rope)
    }

    pub fn describe(&self, architecture: &str, metadata: &mut Metadata) {
        metadata.set(format!("{architecture}.rope.freq_base"), self.base);
        for (key, value) in &self.scaling {
            metadata.set(format!("{architecture}.rope.scaling.{key}"), value.clone());
        }
    }

    /// What each pair's frequency is divided by, as little-endian `f32`, if GGUF stores this
    /// scaling as a tensor.
    pub fn divisors(&self, head: usize) -> Option<Vec<[u8; 4]>> {
        let llama3 = self.llama3.as_ref()?;
        let divisors = (0..head).step_by(2).map(|index| {
            let frequency = f64::from(self.base).powf(-(index as f64) / head as f64);
            (llama3.divisor(frequency) as f32).to_le_bytes()
        });
        Some(divisors.collect())
    }
}

impl Llama3 {
    fn read(section: &Config, config: &Config) -> Result<Self> {
        Ok(Self {
            factor: required(section, "factor")?.into(),
            context: original_context(section, config)?.into(),
            low: required(section, "low_freq_factor")?.into(),
            high: required(section, "high_freq_factor")?.into(),
        })
    }

    fn divisor(&self, frequency: f64) -> f64 {
        let turns = self.context * frequency / TAU;
        let kept = match turns {
            _ if turns <= self.low => 0.0,
            _ if turns >= self.high => 1.0,
            _ => (turns - self.low) / (self.high - self.low),
        };
        (kept + (1.0 - kept) / self.factor).recip()
    }
}

fn yarn(section: &Config, config: &Config) -> Result<Vec<(&'static str, Value)>> {
    let factor = required(section, "factor")?;
    let gain = |strength: f32| 1.0 + 0.1 * strength * factor.max(1.0).ln();
    let strength = |key| Ok::<_, Error>(section.get::<f32>(key)?.filter(|&value| value != 0.0));
    let ratio = strength("mscale")?.zip(strength("mscale_all_dim")?);
    let ratio = ratio.map(|(over, under)| gain(over) / gain(under));
    // The checkpoint's gain replaces YaRN's usual one, while GGUF's key multiplies it.
    let own_gain = section.positive("attention_factor")?.or(ratio);
    let keys = [
        ("type", Some("yarn".into())),
        ("factor", Some(factor.into())),
        (
            "original_context_length",
            Some(original_context(section, config)?.into()),
        ),
        ("attn_factor", own_gain.map(|own| (own / gain(1.0)).into())),
        (
            "yarn_beta_fast",
            section.positive("beta_fast")?.map(Value::from),
        ),
        (
            "yarn_beta_slow",
            section.positive("beta_slow")?.map(Value::from),
        ),
        (
            "yarn_truncate",
            section.get::<bool>("truncate")?.map(Value::from),
        ),
    ];
    let present = keys
        .into_iter()
        .filter_map(|(key, value)| Some((key, value?)));
    Ok(present.collect())
}

fn original_context(section: &Config, config: &Config) -> Result<u32> {
    const KEY: &str = "original_max_position_embeddings";
    let length = match [config, section].into_iter().find(|place| place.has(KEY)) {
        Some(place) => place.count(KEY)?,
        None => config.count("max_position_embeddings")?,
    };
    Ok(length as u32)
}

fn required(section: &Config, key: &str) -> Result<f32> {
    section.positive(key)?.ok_or(section.invalid(key))
}
