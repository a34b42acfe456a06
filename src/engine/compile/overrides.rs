//! Changes that a user makes to a model's metadata before it is lowered.
//!
//! The RoPE settings mean what llama.cpp's flags mean, and become the keys that a converter would
//! have written for them.

use std::sync::Arc;

use kiln_base::progress::Progress;
use kiln_base::{Error, Result, quoted};
use kiln_formats::gguf::{FromValue, Gguf, Metadata, MetadataValue};
use kiln_ir::Op;

use super::{Compiled, lower_portable};
use crate::models;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Overrides {
    pub keys: Vec<(String, MetadataValue)>,
    pub rope: RopeOverrides,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RopeOverrides {
    /// `none`, `linear` or `yarn`.
    pub scaling: Option<String>,
    /// By how much the context is stretched.
    pub factor: Option<f32>,
    pub base: Option<f32>,
    pub original_context: Option<u32>,
    /// How far YaRN leaves the high frequencies as they are: 0 is linear scaling, and 1 is YaRN.
    pub extrapolation: Option<f32>,
    pub magnitude: Option<f32>,
    pub beta_fast: Option<f32>,
    pub beta_slow: Option<f32>,
}

impl Overrides {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Sets [`Self::keys`], which is all that matters to a tokenizer. False removes a key of any
    /// other type.
    pub fn set_keys(&self, metadata: &mut Metadata, progress: &dyn Progress) -> Result<()> {
        let own = format!("{}.", models::architecture(metadata).unwrap_or_default());
        for (key, value) in &self.keys {
            let is_read = [&*own, "tokenizer.", "general."].map(|start| key.starts_with(start));
            match metadata.value(key).map(type_name) {
                Some(old) if old != "bool" && *value == false.into() => {
                    metadata.retain(|other| other != key);
                    continue;
                }
                Some(old)
                    if old != type_name(value) && (old, type_name(value)) != ("float", "int") =>
                {
                    return Err(Error::Input(format!(
                        "the model's key {} has the type {old}; override it with that",
                        quoted(key)
                    )));
                }
                None if !is_read.contains(&true) => progress.notice(&format!(
                    "warning: the key {} is not one of this model's, so its override has no effect",
                    quoted(key)
                )),
                _ => {}
            }
            metadata.set(key, value.clone());
        }
        Ok(())
    }

    /// Compiles a model from its file's own metadata with these changes.
    pub fn compile(
        &self,
        original: &Metadata,
        gguf: Arc<Gguf>,
        fuse: bool,
        progress: &dyn Progress,
    ) -> Result<Compiled> {
        let lower = |metadata: &Metadata| {
            lower_portable(metadata, &gguf).map_err(|error| match error {
                error if lower_portable(original, &gguf).is_err() => error,
                error => {
                    let text = error.to_string();
                    let fault = text.rsplit_once("; ").map_or(&*text, |(fault, _)| fault);
                    Error::Input(format!("with the overrides, {fault}; correct them"))
                }
            })
        };
        let mut metadata = original.clone();
        self.set_keys(&mut metadata, progress)?;
        let mut portable = lower(&metadata)?;
        if self.rope != RopeOverrides::default() {
            if (portable.nodes().iter()).any(|node| matches!(node.op, Op::Angles(_))) {
                self.rope.set_keys(&mut metadata, progress)?;
                portable = lower(&metadata)?;
            } else {
                progress.notice("warning: this model has no RoPE, so its settings have no effect");
            }
        }
        Ok(Compiled {
            overrides: self.clone(),
            ..Compiled::from_portable(metadata, gguf, portable, fuse, None)?
        })
    }
}

/// Names a value's type as llama.cpp's overrides do. One number can stand for an array that has one
/// for each layer.
fn type_name(value: &MetadataValue) -> &'static str {
    use kiln_formats::gguf::NumberType::{Bool, F32, F64};
    match value {
        MetadataValue::Text(_) => "str",
        MetadataValue::StringArray(_) => "array of strings",
        MetadataValue::Number(Bool, _) => "bool",
        MetadataValue::Number(F32 | F64, _) | MetadataValue::Numbers(F32 | F64, _) => "float",
        MetadataValue::Number(..) | MetadataValue::Numbers(..) => "int",
    }
}

impl RopeOverrides {
    fn set_keys(&self, metadata: &mut Metadata, progress: &dyn Progress) -> Result<()> {
        let architecture = models::architecture(metadata)?.to_owned();
        let key = |name: &str| format!("{architecture}.rope.{name}");
        let number = |name: &str| metadata.value(&key(name)).and_then(f32::from_value);

        let trained = models::trained_context(metadata)?;
        let original = match self.original_context {
            Some(tokens) => tokens as usize,
            None => models::original_context(metadata)?,
        };
        let own: Option<&str> = metadata.get(&key("scaling.type"))?;
        let scaling = match (self.scaling.as_deref().or(own), self.extrapolation) {
            (Some("none"), _) => Some("none"),
            (Some("yarn"), Some(0.0)) => Some("linear"),
            (_, Some(mix)) if mix > 0.0 => Some("yarn"),
            (scaling, _) => scaling,
        }
        .map(String::from);
        let is_yarn = scaling.as_deref() == Some("yarn");
        let factor = match scaling.as_deref() {
            Some(kind @ ("none" | "longrope")) => {
                if self.factor.is_some() {
                    progress.notice(&format!(
                        "warning: the RoPE scaling is {kind}, so its factor has no effect"
                    ));
                }
                (kind == "none").then_some(1.0)
            }
            _ => self.factor,
        };
        if is_yarn && self.magnitude.is_some() {
            progress.notice(
                "warning: as in llama.cpp, YaRN takes its attention factor from its scale, so the \
                 one that was given has no effect",
            );
        }
        let magnitude = self.magnitude.filter(|_| !is_yarn);
        let magnitude = magnitude.map(|it| it * number("scaling.attn_factor").unwrap_or(1.0));

        if let Some(scaling) = scaling {
            if !is_yarn {
                metadata.retain(|name| !name.starts_with(&key("scaling.yarn_")));
            }
            metadata.set(key("scaling.type"), &*scaling);
        }
        metadata.set(key("scaling.original_context_length"), original as u32);
        let stretched =
            (original as f64 * f64::from(factor.unwrap_or(1.0))).min(f64::from(1 << 30));
        if stretched as usize > trained {
            metadata.set(format!("{architecture}.context_length"), stretched as u32);
        }
        for (name, value) in [
            ("scaling.factor", factor),
            ("freq_base", self.base),
            ("scaling.attn_factor", magnitude),
            (
                "scaling.yarn_ext_factor",
                self.extrapolation.filter(|_| is_yarn),
            ),
            ("scaling.yarn_beta_fast", self.beta_fast),
            ("scaling.yarn_beta_slow", self.beta_slow),
        ] {
            value.inspect(|&value| metadata.set(key(name), value));
        }
        Ok(())
    }
}
