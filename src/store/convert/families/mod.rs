//! What the converter knows about each architecture. Each family has one short file, written with
//! the types of [`table`].

mod bert;
mod common;
mod embedding_gemma;
mod gemma;
mod gemma4;
mod gemma4_towers;
mod gpt2;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod mistral3;
mod phi3;
mod pixtral;
mod qwen;
mod qwen35;
mod qwen4;
mod qwen_vision;
mod siglip;
mod table;
mod towers;

use kiln_base::{Error, Result, quoted};
use kiln_formats::gguf::Metadata;
use serde_json::Value;

use super::config::Config;
use table::{Component, Setting};

pub use embedding_gemma::DENSE_MODULES;
pub use table::{DimSpec, Family, Network, Positions, Storage, TensorKind, TensorSpec, Tower};

static FAMILIES: &[&Family] = &[
    &llama::LLAMA,
    &llama::IDEFICS3,
    &llama::MISTRAL,
    &llama::MIXTRAL,
    &llama::SMOLLM3,
    &mistral3::MINISTRAL3,
    &mistral3::MISTRAL3,
    &qwen::QWEN2,
    &qwen::QWEN2_MOE,
    &qwen::QWEN3,
    &qwen::QWEN3_MOE,
    &qwen::QWEN3_VL,
    &qwen35::QWEN35,
    &qwen35::QWEN35_MOE,
    &qwen4::QWEN4,
    &qwen4::QWEN4_EXP,
    &qwen4::QWEN4_MOE,
    &gemma::GEMMA,
    &gemma::GEMMA2,
    &embedding_gemma::EMBEDDING_GEMMA,
    &gemma::GEMMA3,
    &gemma4::GEMMA4,
    &gemma4::UNIFIED,
    &gemma4::ASSISTANT,
    &gpt_oss::GPT_OSS,
    &granite::HYBRID_MOE,
    &granite::HYBRID,
    &granite::GRANITE4_DENSE,
    &granite::GRANITE,
    &granite::GRANITE_MOE,
    &lfm2::LFM2,
    &phi3::PHI3,
    &gpt2::GPT2,
    &bert::BERT,
    &bert::CROSS_ENCODER,
    &bert::ROBERTA,
    &bert::ROBERTA_RERANKER,
    &bert::MPNET,
];

impl Family {
    pub fn of(config: &Config) -> Result<&'static Self> {
        let classes: Vec<String> = config.get("architectures")?.unwrap_or_default();
        let class = classes.first().ok_or(config.invalid("architectures"))?;
        let mut text = config.clone();
        text.lift("text_config")?;
        for family in FAMILIES {
            if family.classes.contains(&class.as_str()) && (family.only_if)(&text)? {
                return Ok(family);
            }
        }
        let mut known: Vec<_> = FAMILIES.iter().map(|family| family.architecture).collect();
        known.sort_unstable();
        known.dedup();
        Err(Error::Unsupported(format!(
            "Kiln cannot convert the architecture {}, only {}; use a GGUF of the model",
            quoted(class),
            known.join(", ")
        )))
    }

    /// Whether the checkpoint is of a class such as `Qwen3Model`, which ends at the last norm.
    pub fn is_headless(config: &Config) -> Result<bool> {
        let classes: Vec<String> = config.get("architectures")?.unwrap_or_default();
        Ok(classes
            .iter()
            .any(|class| class.ends_with("Model") && !class.ends_with("LMHeadModel")))
    }

    pub fn network(&self) -> Network {
        Network {
            architecture: self.architecture,
            layers: [self.layers, "blk"],
            layer_numbers: table::every_layer,
            components: self.components,
        }
    }
}

impl Tower {
    pub fn has(&self, tensor: &str) -> bool {
        self.owns.iter().any(|piece| tensor.contains(piece))
    }
}

impl Network {
    /// Fills in the settings that `config` omits, and refuses a variant that GGUF cannot describe.
    pub fn complete(&self, config: &mut Config) -> Result<()> {
        for component in self.components {
            for (key, value) in entries((component.defaults)()) {
                config.set_if_absent(&key, value);
            }
        }
        for (key, derive) in self.all(|component| component.derived) {
            if !config.has(key) {
                config.set(key, derive(config)?);
            }
        }
        for component in self.components {
            for (key, allowed) in entries((component.allowed)(config)?) {
                self.check(config, &key, &allowed)?;
            }
        }
        Ok(())
    }

    fn check(&self, config: &Config, key: &str, allowed: &Value) -> Result<()> {
        let Some(value) = config.get::<Value>(key)? else {
            return Ok(());
        };
        let same = |other: &Value| match (value.as_f64(), other.as_f64()) {
            (Some(a), Some(b)) => a == b,
            _ => value == *other,
        };
        if allowed.as_array().is_some_and(|all| all.iter().any(same)) {
            return Ok(());
        }
        Err(Error::Unsupported(format!(
            "the checkpoint's `{key}` is {}, which a {} GGUF cannot express; use another model",
            quoted(&value.to_string().replace('"', "")),
            self.architecture
        )))
    }

    pub fn describe(&self, config: &Config, metadata: &mut Metadata) -> Result<()> {
        for (key, setting) in self.all(|component| component.keys) {
            let key = format!("{}.{key}", self.architecture);
            match *setting {
                Setting::CountIfSet(name) | Setting::NumberIfSet(name) if !config.has(name) => {}
                Setting::Count(name) | Setting::CountIfSet(name) => {
                    metadata.set(key, config.count(name)? as u32);
                }
                Setting::Number(name) | Setting::NumberIfSet(name) => {
                    metadata.set(key, config.positive(name)?.ok_or(config.invalid(name))?);
                }
                Setting::Flag(flag) => metadata.set(key, flag),
                Setting::Text(text) => metadata.set(key, text),
                Setting::Computed(compute) => {
                    if let Some(value) = compute(config)? {
                        metadata.set(key, value);
                    }
                }
            }
        }
        Ok(())
    }

    /// Returns a tensor's name as the tables spell it, or `None` if they ignore it.
    pub fn canonical_name(&self, name: &str) -> Option<String> {
        let mut ignored = self.all(|component| component.ignored);
        let rename = |name: String, (from, to): &(&str, &str)| name.replacen(from, to, 1);
        (!ignored.any(|piece| name.contains(piece))).then(|| {
            self.all(|component| component.renames)
                .fold(name.into(), rename)
        })
    }

    /// Makes `settings`, a copy of `config`, describe the given layer.
    pub fn select_layer(&self, config: &Config, layer: usize, settings: &mut Config) -> Result<()> {
        for component in self.components {
            for (key, value) in entries((component.per_layer)(config, layer)?) {
                settings.set(&key, value);
            }
        }
        Ok(())
    }

    pub fn has_draft_head(&self) -> bool {
        self.components.iter().any(|it| it.has_draft_head)
    }

    pub fn tensors(&self, config: &Config) -> Result<Vec<&'static TensorSpec>> {
        self.specs(config, |component| component.tensors)
    }

    /// `settings` come from [`Self::select_layer`].
    pub fn layer_tensors(&self, settings: &Config) -> Result<Vec<&'static TensorSpec>> {
        self.specs(settings, |component| component.layer_tensors)
    }

    fn specs(
        &self,
        config: &Config,
        field: fn(&Component) -> &'static [TensorSpec],
    ) -> Result<Vec<&'static TensorSpec>> {
        let mut specs = Vec::new();
        for component in self.components {
            if component.only_if.map_or(Ok(true), |key| config.flag(key))? {
                specs.extend(field(component));
            }
        }
        Ok(specs)
    }

    fn all<T>(&self, field: fn(&Component) -> &'static [T]) -> impl Iterator<Item = &'static T> {
        self.components
            .iter()
            .flat_map(move |component| field(component))
    }
}

fn entries(object: Value) -> serde_json::Map<String, Value> {
    match object {
        Value::Object(entries) => entries,
        _ => Default::default(),
    }
}
