//! Carries the maker's sampling defaults from `generation_config.json` into `general.sampling`.

use std::path::Path;

use kiln_base::Result;
use kiln_formats::gguf::Metadata;

use super::checkpoint::GENERATION_CONFIG;
use super::config::Config;

/// Each setting's name in transformers, and in GGUF.
const FLOATS: [(&str, &str); 4] = [
    ("temperature", "temp"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("repetition_penalty", "penalty_repeat"),
];

pub fn describe(folder: &Path, metadata: &mut Metadata) -> Result<()> {
    let generation = Config::read_optional(&folder.join(GENERATION_CONFIG))?;
    // A recommendation that is not a number is no reason to refuse the weights.
    let number = |key| generation.get::<f32>(key).ok().flatten();
    if let Some(count) = number("top_k") {
        metadata.set("general.sampling.top_k", count as i32);
    }
    for (key, name) in FLOATS {
        if let Some(value) = number(key) {
            metadata.set(format!("general.sampling.{name}"), value);
        }
    }
    Ok(())
}
