//! RoPE's base and scaling, from `rope_scaling` or from `rope_parameters`, which replaced it.

use std::f64::consts::TAU;

use kiln_base::{Error, Result, quoted};
use kiln_formats::gguf::{Metadata, MetadataValue};

use super::config::Config;

/// The divisor that stops a pair from rotating.
const UNROTATED: f32 = 1e30;

pub struct RopeConfig {
    /// GGUF's keys under `rope`.
    keys: Vec<(&'static str, MetadataValue)>,
    /// The scalings that GGUF stores as tensors. Each has a name, and a divisor for the frequency
    /// of each pair, as a little-endian `f32`.
    pub divisors: Vec<(&'static str, Vec<[u8; 4]>)>,
}

/// Llama 3.1 divides the low frequencies by `factor`, keeps the high ones, and interpolates between
/// the two.
struct Llama3 {
    factor: f64,
    context: f64,
    /// The bounds of the interpolated band, in rotations over the original context.
    low: f64,
    high: f64,
}

impl RopeConfig {
    /// `scalings` are the kinds that the architecture can have.
    pub fn read(config: &Config, scalings: &[&str]) -> Result<Self> {
        let (old, new) = (config.section("rope_scaling")?, parameters(config)?);
        let mut base = required(config, "rope_theta")?;
        for section in [&new, &old].into_iter().flatten() {
            base = section.positive("rope_theta")?.unwrap_or(base);
        }
        let width = rotated_width(config)?;
        let mut rope = Self {
            keys: vec![
                ("freq_base", base.into()),
                ("dimension_count", (width as u32).into()),
            ],
            divisors: Vec::new(),
        };
        let Some(section) = old.or(new) else {
            return Ok(rope);
        };
        let kind: Option<String> = section.get("rope_type")?.or(section.get("type")?);
        let kind = kind.as_deref().unwrap_or("default");
        match (kind, scalings.contains(&kind)) {
            // Dynamic scaling only starts beyond the model's own context length.
            ("default" | "dynamic", _) => {}
            ("linear", true) => rope.keys.extend([
                ("scaling.type", "linear".into()),
                ("scaling.factor", required(&section, "factor")?.into()),
            ]),
            ("yarn", true) => rope.keys.extend(yarn(&section, config)?),
            ("llama3", true) => {
                let llama3 = Llama3::read(&section, config)?;
                let divisors = (0..width).step_by(2).map(|index| {
                    let frequency = f64::from(base).powf(-(index as f64) / width as f64);
                    (llama3.divisor(frequency) as f32).to_le_bytes()
                });
                rope.divisors
                    .push(("rope_freqs.weight", divisors.collect()));
            }
            // Gemma 4 rotates the first pairs at the frequencies that they have in a whole head.
            ("proportional", true) => {
                let share = section.positive("partial_rotary_factor")?.unwrap_or(1.0);
                let factor = section.positive("factor")?.unwrap_or(1.0);
                let rotated = (share * width as f32 / 2.0) as usize;
                let divisors = (0..width / 2).map(|pair| match pair < rotated {
                    true => factor.to_le_bytes(),
                    false => UNROTATED.to_le_bytes(),
                });
                rope.divisors
                    .push(("rope_freqs.weight", divisors.collect()));
            }
            ("longrope" | "su", true) => rope.add_longrope(&section, config, width)?,
            _ => {
                return Err(Error::Unsupported(format!(
                    "Kiln cannot convert the RoPE scaling {} in this architecture; \
                     use a GGUF of the model",
                    quoted(kind)
                )));
            }
        }
        Ok(rope)
    }

    /// LongRoPE has one set of divisors for the original context, and one for longer ones.
    fn add_longrope(&mut self, section: &Config, config: &Config, width: usize) -> Result<()> {
        for (key, tensor) in [
            ("long_factor", "rope_factors_long.weight"),
            ("short_factor", "rope_factors_short.weight"),
        ] {
            let factors: Vec<f32> = section.get(key)?.unwrap_or_default();
            if factors.len() != width / 2 || factors.iter().any(|&factor| factor <= 0.0) {
                return Err(section.invalid(key));
            }
            let divisors = factors.into_iter().map(f32::to_le_bytes);
            self.divisors.push((tensor, divisors.collect()));
        }
        let original = original_context(section, config)? as f32;
        let stretch = config.count("max_position_embeddings")? as f32 / original;
        let stretch = section.positive("factor")?.unwrap_or(stretch);
        let usual = (1.0 + stretch.max(1.0).ln() / original.ln()).sqrt();
        let gain = section.positive("attention_factor")?.unwrap_or(usual);
        self.keys.push(("scaling.attn_factor", gain.into()));
        Ok(())
    }

    pub fn describe(&self, architecture: &str, metadata: &mut Metadata) {
        for (key, value) in &self.keys {
            metadata.set(format!("{architecture}.rope.{key}"), value.clone());
        }
    }
}

/// Returns the settings of RoPE, under either of their names.
pub fn settings(config: &Config) -> Result<Option<Config>> {
    Ok(config.section("rope_scaling")?.or(parameters(config)?))
}

/// Returns the `rope_parameters` section. If each kind of layer has its own, GGUF's main keys
/// describe the layers with full attention.
fn parameters(config: &Config) -> Result<Option<Config>> {
    let Some(section) = config.section("rope_parameters")? else {
        return Ok(None);
    };
    Ok(section.section("full_attention")?.or(Some(section)))
}

/// Returns how many dimensions of a head are rotated: all of them, unless the family derives a
/// `rotary_dim`. The layers with full attention may have heads of their own size.
fn rotated_width(config: &Config) -> Result<usize> {
    let head_key = match config.has("global_head_dim") {
        true => "global_head_dim",
        false => "head_dim",
    };
    let head = config.count(head_key)?;
    let key = match config.has("rotary_dim") {
        true => "rotary_dim",
        false => head_key,
    };
    let width = config.count(key)?;
    let fits = width.is_multiple_of(2) && width <= head && head.is_multiple_of(2);
    fits.then_some(width).ok_or(config.invalid(key))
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

fn yarn(section: &Config, config: &Config) -> Result<Vec<(&'static str, MetadataValue)>> {
    let factor = required(section, "factor")?;
    let gain = |strength: f32| 1.0 + 0.1 * strength * factor.max(1.0).ln();
    let strength = |key| Ok::<_, Error>(section.get::<f32>(key)?.filter(|&value| value != 0.0));
    let ratio = strength("mscale")?.zip(strength("mscale_all_dim")?);
    let ratio = ratio.map(|(over, under)| gain(over) / gain(under));
    // The checkpoint's attention factor replaces YaRN's default, whereas GGUF's key multiplies it.
    let own_gain = section.positive("attention_factor")?.or(ratio);
    let keys = [
        ("scaling.type", Some("yarn".into())),
        ("scaling.factor", Some(factor.into())),
        (
            "scaling.original_context_length",
            Some(original_context(section, config)?.into()),
        ),
        (
            "scaling.attn_factor",
            own_gain.map(|own| (own / gain(1.0)).into()),
        ),
        (
            "scaling.yarn_beta_fast",
            section.positive("beta_fast")?.map(MetadataValue::from),
        ),
        (
            "scaling.yarn_beta_slow",
            section.positive("beta_slow")?.map(MetadataValue::from),
        ),
        (
            "scaling.yarn_truncate",
            section.get::<bool>("truncate")?.map(MetadataValue::from),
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
