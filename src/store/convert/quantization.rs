//! Reads how a checkpoint is quantised, and refuses every way but FP8 and MXFP4.

use kiln_base::{Error, Result, quoted};
use serde_json::Value;

use super::config::Config;

pub const UNQUANTISED: &str =
    "use a GGUF of the model, or the original F32, F16 or BF16 checkpoint";

/// What transformers assumes for the method `fp8`, and what ModelOpt uses.
const USUAL_BLOCK: [usize; 2] = [128, 128];
const MXFP8_BLOCK: [usize; 2] = [1, 32];

#[derive(Clone)]
pub enum Quantization {
    None,
    /// Has the shapes of a block of weights with one scale, if the settings give any.
    Fp8(Vec<[usize; 2]>),
    Mxfp4,
}

impl Quantization {
    pub fn read(config: &Config) -> Result<Self> {
        let text = config.section("text_config")?;
        for place in [config].into_iter().chain(&text) {
            // The second spelling is MLX's, whose files may have the first as well.
            for key in ["quantization", "quantization_config"] {
                if let Some(section) = place.section(key)? {
                    return Self::of_section(&section);
                }
            }
        }
        Ok(Self::None)
    }

    fn of_section(section: &Config) -> Result<Self> {
        let method = section.get::<String>("quant_method")?;
        let in_blocks = |usual| -> Result<_> {
            let block = block(section, "weight_block_size")?.unwrap_or(usual);
            Ok(Some(Self::Fp8(vec![block])))
        };
        let known = match method.as_deref() {
            Some("mxfp4") => Some(Self::Mxfp4),
            Some("fp8") => in_blocks(USUAL_BLOCK)?,
            Some("mxfp8") => in_blocks(MXFP8_BLOCK)?,
            Some("fbgemm_fp8") => Some(Self::Fp8(Vec::new())),
            Some("compressed-tensors") => compressed_tensors(section)?,
            Some("modelopt") => (section.get::<String>("quant_algo")?)
                .filter(|algorithm| algorithm.starts_with("FP8"))
                .map(|_| Self::Fp8(vec![USUAL_BLOCK])),
            _ => None,
        };
        known.ok_or_else(|| {
            let method = method.map_or(String::new(), |name| format!(" by {}", quoted(&name)));
            Error::Unsupported(format!(
                "the checkpoint is already quantised{method}, and not to plain FP8 or MXFP4; \
                 {UNQUANTISED}"
            ))
        })
    }

    pub fn blocks(&self) -> &[[usize; 2]] {
        match self {
            Self::Fp8(blocks) => blocks,
            _ => &[],
        }
    }
}

/// This is the format of vLLM's LLM Compressor. Each group of modules has a scheme of its own.
fn compressed_tensors(section: &Config) -> Result<Option<Quantization>> {
    const GROUPS: &str = "config_groups";
    // A transform rotates the weights, and expects the same of the activations.
    let transforms = section.section("transform_config")?;
    let groups = section.section(GROUPS)?;
    let Some(groups) = groups.filter(|_| !transforms.is_some_and(|it| it.has(GROUPS))) else {
        return Ok(None);
    };
    let mut blocks = Vec::new();
    for name in groups.keys() {
        let weights = groups.section(name)?.map(|group| group.section("weights"));
        let Some(weights) = weights.transpose()?.flatten() else {
            return Ok(None);
        };
        let scheme = [weights.get::<Value>("type")?, weights.get("num_bits")?];
        if scheme != [Some("float".into()), Some(8.into())] {
            return Ok(None);
        }
        blocks.extend(block(&weights, "block_structure")?);
        // Older files give -1 for a whole row.
        let group = weights.get::<isize>("group_size")?.filter(|&size| size > 0);
        blocks.extend(group.map(|size| [1, size.unsigned_abs()]));
    }
    Ok(Some(Quantization::Fp8(blocks)))
}

fn block(section: &Config, key: &str) -> Result<Option<[usize; 2]>> {
    match section.get::<[usize; 2]>(key)? {
        Some(block) if block.contains(&0) => Err(section.invalid(key)),
        block => Ok(block),
    }
}
