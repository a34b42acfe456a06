//! Settings that are stored with a model, for the command line to override.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;

/// The fields have the names of an Ollama Modelfile's parameters. The caller supplies `Sampling`,
/// the type that parses the sampler's settings.
#[derive(Default, Deserialize)]
pub struct Presets<Sampling> {
    #[serde(skip)]
    pub system: Option<String>,
    pub num_ctx: Option<usize>,
    pub num_predict: Option<i64>,
    #[serde(default)]
    pub stop: Vec<String>,
    #[serde(flatten)]
    pub sampling: Sampling,
    #[serde(flatten)]
    pub(super) others: BTreeMap<String, IgnoredAny>,
}

impl<Sampling> Presets<Sampling> {
    /// Returns a warning that names the stored settings which Kiln ignores, if there are any.
    pub fn warning(&self) -> Option<String> {
        let names = self
            .others
            .keys()
            .map(|name| name.escape_debug().to_string());
        let names = Vec::from_iter(names).join(", ");
        (!names.is_empty()).then(|| format!("Kiln does not apply the model's stored {names}"))
    }
}
