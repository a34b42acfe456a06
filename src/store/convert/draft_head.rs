//! Finds the layers for multi-token prediction (MTP), which follow the model's own in the GGUF.
//!
//! transformers drops them when it saves a fine-tuned model, but keeps the setting that declares
//! them. So the tensors decide how many there are.

use kiln_base::Result;

use super::checkpoint::SafetensorsFiles;
use super::config::Config;

/// The setting from which the tables take the number of layers to write.
pub const LAYERS: &str = "draft_layers";
/// What comes before a layer's number in the checkpoint's names.
pub const PREFIX: &str = "mtp.layers";

/// No model has more than a few.
const MAX_LAYERS: usize = 16;

pub fn has(tensor: &str) -> bool {
    tensor.starts_with("mtp.") || tensor.contains(".mtp.")
}

pub fn layers_to_write(config: &Config) -> Result<usize> {
    Ok(config.get(LAYERS)?.unwrap_or(0))
}

pub fn declared_layers(config: &Config) -> Result<usize> {
    let layers = config.get("mtp_num_hidden_layers")?.unwrap_or(0);
    Ok(MAX_LAYERS.min(layers))
}

/// A stray tensor of the head counts as a layer, so that what is missing gets named.
pub fn stored_layers(shards: &SafetensorsFiles) -> usize {
    let names: Vec<_> = shards.names().filter(|name| has(name)).collect();
    let is_stored = |layer: &usize| {
        let prefix = format!("{PREFIX}.{layer}.");
        names.iter().any(|it| *layer == 0 || it.contains(&prefix))
    };
    (0..MAX_LAYERS).take_while(is_stored).count()
}
