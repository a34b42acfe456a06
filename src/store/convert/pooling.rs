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
    #[serde(default)]
    path: String,
}

/// Returns the folders of the `Dense` modules, and refuses any module that GGUF has no place for.
pub fn dense_folders(folder: &Path) -> Result<Vec<String>> {
    let (mut folders, mut is_normalized) = (Vec::new(), false);
    if folder.join(MODULES).exists() {
        for ModuleJson { class, path } in text_file::read_json::<Vec<_>>(&folder.join(MODULES))? {
            match class.rsplit('.').next().unwrap_or_default() {
                "Transformer" | "Pooling" => {}
                "Normalize" => is_normalized = true,
                // A reader of the GGUF normalises last.
                "Dense" if !is_normalized => folders.push(path),
                name => return Err(unsupported("module", name)),
            }
        }
    }
    Ok(folders)
}

/// Returns GGUF's `pooling_type`, or `None` if the checkpoint has no pooling module.
pub fn read(folder: &Path) -> Result<Option<u32>> {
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

pub fn unsupported(what: &str, name: &str) -> Error {
    Error::Unsupported(format!(
        "GGUF cannot express the sentence-transformers {what} {}; use another model",
        quoted(name)
    ))
}
