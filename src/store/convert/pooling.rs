//! How a sentence-transformers model pools the hidden states of a text into one embedding.

use std::path::Path;

use kiln_base::{Error, Result, quoted};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::checkpoint::{MODULES, POOLING};
use super::text_file;

#[derive(Deserialize)]
struct ModuleJson {
    #[serde(rename = "type")]
    class: String,
}

/// Returns GGUF's `pooling_type`, or `None` if the checkpoint has no pooling module.
pub fn read(folder: &Path) -> Result<Option<u32>> {
    if folder.join(MODULES).exists() {
        for ModuleJson { class } in text_file::read_json::<Vec<_>>(&folder.join(MODULES))? {
            let name = class.rsplit('.').next().unwrap_or_default();
            if !matches!(name, "Transformer" | "Pooling" | "Normalize") {
                return Err(unsupported("module", name));
            }
        }
    }
    if !folder.join(POOLING).exists() {
        return Ok(None);
    }
    let settings: Map<String, Value> = text_file::read_json(&folder.join(POOLING))?;
    // Older files have a flag for each mode, and newer ones name it.
    let modes = settings.iter().filter_map(|(key, value)| match value {
        Value::Bool(true) => key.strip_prefix("pooling_mode_"),
        Value::String(mode) if key == "pooling_mode" => Some(mode),
        _ => None,
    });
    match Vec::from_iter(modes)[..] {
        ["mean" | "mean_tokens"] => Ok(Some(1)),
        ["cls" | "cls_token"] => Ok(Some(2)),
        ["lasttoken"] => Ok(Some(3)),
        ref others => Err(unsupported("pooling", &others.join(" + "))),
    }
}

fn unsupported(what: &str, name: &str) -> Error {
    Error::Unsupported(format!(
        "GGUF cannot express the sentence-transformers {what} {}; use another model",
        quoted(name)
    ))
}
