//! What the converter knows about each architecture: one table a family.

mod llama;

use serde_json::Value;

use super::config::Config;
use crate::error::{Error, Result, quoted};
use crate::gguf::Metadata;

static FAMILIES: &[&Family] = &[&llama::LLAMA];

pub struct Family {
    /// The transformers classes, as `architectures` in `config.json` names them.
    classes: &'static [&'static str],
    /// GGUF's `general.architecture`.
    pub architecture: &'static str,
    /// What transformers assumes for a setting that is left out. Applied in order.
    defaults: &'static [(&'static str, Fallback)],
    /// Settings that GGUF has no key for, and the one value that the architecture implies.
    fixed: &'static [(&'static str, &'static str)],
    /// Each GGUF key, without the architecture's prefix, and the setting that gives its value.
    keys: &'static [(&'static str, Setting)],
    pub tensors: &'static [Tensor],
    /// What comes before a layer's number in the checkpoint's names.
    pub layer_prefix: &'static str,
    pub layer_tensors: &'static [Tensor],
    /// The endings of the names of buffers that are not weights.
    pub ignored: &'static [&'static str],
}

type Fallback = fn(&Config) -> Result<Value>;

enum Setting {
    Count(&'static str),
    Number(&'static str),
}

/// The product of these settings.
pub type Dim = &'static [&'static str];

/// A module's weight, and its bias if the checkpoint has one. The names lack those two endings.
pub struct Tensor {
    pub from: &'static str,
    pub to: &'static str,
    /// Outermost first.
    pub shape: &'static [Dim],
    /// Its outputs go through RoPE, and GGUF pairs them differently.
    pub rotary: bool,
    /// The setting that allows it to be absent.
    pub optional_if: Option<&'static str>,
}

impl Tensor {
    const fn new(from: &'static str, to: &'static str, shape: &'static [Dim]) -> Self {
        Self {
            from,
            to,
            shape,
            rotary: false,
            optional_if: None,
        }
    }

    const fn rotary(mut self) -> Self {
        self.rotary = true;
        self
    }

    const fn optional_if(mut self, setting: &'static str) -> Self {
        self.optional_if = Some(setting);
        self
    }
}

impl Family {
    pub fn of(config: &Config) -> Result<&'static Self> {
        let classes: Vec<String> = config.get("architectures")?.unwrap_or_default();
        let class = classes.first().ok_or(config.invalid("architectures"))?;
        let mut families = FAMILIES.iter().copied();
        let family = families.find(|family| family.classes.contains(&class.as_str()));
        family.ok_or_else(|| {
            let known: Vec<_> = FAMILIES.iter().flat_map(|f| f.classes).copied().collect();
            Error::Unsupported(format!(
                "Kiln cannot convert the architecture {}, only {}; use a GGUF of the model",
                quoted(class),
                known.join(", ")
            ))
        })
    }

    /// Fills in the defaults, and refuses a variant that GGUF cannot describe.
    pub fn complete(&self, config: &mut Config) -> Result<()> {
        for (key, fallback) in self.defaults {
            if !config.has(key) {
                config.set(key, fallback(config)?);
            }
        }
        for (key, implied) in self.fixed {
            if let Some(value) = config.get::<String>(key)?.filter(|value| value != implied) {
                return Err(Error::Unsupported(format!(
                    "the checkpoint's `{key}` is {}, and a {} GGUF means `{implied}`; \
                     use another model",
                    quoted(&value),
                    self.architecture
                )));
            }
        }
        Ok(())
    }

    pub fn describe(&self, config: &Config, metadata: &mut Metadata) -> Result<()> {
        for (key, setting) in self.keys {
            let key = format!("{}.{key}", self.architecture);
            match *setting {
                Setting::Count(name) => metadata.set(key, config.count(name)? as u32),
                Setting::Number(name) => {
                    metadata.set(key, config.positive(name)?.ok_or(config.invalid(name))?);
                }
            }
        }
        Ok(())
    }
}
