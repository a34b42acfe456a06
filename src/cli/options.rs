//! The arguments that several commands share.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use clap::builder::{PossibleValue, PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use kiln_engine::compile::Compiled;
use kiln_engine::models::Pooling;
use kiln_engine::plan::{self, Plan};
use kiln_formats::gguf::{Gguf, Metadata};
use kiln_text::Tokenizer;

use super::lora_args::LoraArgs;
use super::override_args::OverrideArgs;
use super::progress::Bars;
use super::{Failure, Outcome};
use crate::load::{self, ModelSource};

/// Parses a whole number from `least` to `most`.
pub fn between(least: u64, most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..=most)
}

/// Parses one of `choices`. Only a type's own crate could derive `ValueEnum` for it.
pub fn one_of<T: Clone + Send + Sync + 'static>(
    choices: impl IntoIterator<Item = (impl Into<PossibleValue>, T)>,
) -> impl TypedValueParser<Value = T> {
    let (names, values): (Vec<PossibleValue>, Vec<T>) = choices
        .into_iter()
        .map(|(name, value)| (name.into(), value))
        .unzip();
    PossibleValuesParser::new(names.clone()).map(move |given| {
        let index = names.iter().position(|name| name.matches(&given, false));
        values[index.expect("clap has checked the name")].clone()
    })
}

pub fn pooling() -> impl TypedValueParser<Value = Pooling> {
    one_of([
        ("none", Pooling::None),
        ("mean", Pooling::Mean),
        ("cls", Pooling::Cls),
        ("last", Pooling::Last),
        ("rank", Pooling::Rank),
    ])
}

pub fn batch_size() -> RangedU64ValueParser<usize> {
    between(1, 1 << 16)
}

#[derive(clap::Args)]
pub struct ModelArg {
    /// A GGUF file, a plan, a safetensors folder, owner/repo[:QUANT] on Hugging Face, or Ollama's name:tag
    #[arg(value_name = "MODEL")]
    positional: Option<OsString>,
    /// The same as MODEL
    #[arg(short, long, value_name = "MODEL", conflicts_with = "hf_repo")]
    model: Option<OsString>,
    /// A model on Hugging Face, even if a file has that name (also -hf)
    #[arg(long, value_name = "OWNER/REPO")]
    hf_repo: Option<OsString>,
    #[command(flatten)]
    pub adapters: LoraArgs,
    #[command(flatten)]
    pub overrides: OverrideArgs,
}

impl ModelArg {
    /// Names a second model, which comes from a flag of its own.
    pub fn named(name: &OsString) -> Self {
        Self {
            positional: Some(name.clone()),
            model: None,
            hf_repo: None,
            adapters: LoraArgs::default(),
            overrides: OverrideArgs::default(),
        }
    }

    /// Takes the first positional argument if `-m` or `-hf` names the model, since it is then the
    /// text.
    pub fn take_spare(&mut self) -> Option<OsString> {
        let is_named = self.model.is_some() || self.hf_repo.is_some();
        self.positional.take_if(|_| is_named)
    }

    pub fn source(&self) -> Outcome<ModelSource> {
        self.source_named(self.name()?)
    }

    /// The same for a command whose model is optional. Without one, the name is empty.
    #[cfg(feature = "server")]
    pub fn source_if_any(&self) -> Outcome<ModelSource> {
        match (&self.positional, &self.model, &self.hf_repo) {
            (None, None, None) => self.source_named(OsStr::new("")),
            _ => self.source(),
        }
    }

    fn source_named(&self, name: &OsStr) -> Outcome<ModelSource> {
        Ok(ModelSource {
            name: name.into(),
            from_hub: self.hf_repo.is_some(),
            adapters: self.adapters.files()?,
            overrides: self.overrides.overrides(),
            ..ModelSource::default()
        })
    }

    /// Downloads or converts the model if need be.
    pub fn path(&self) -> Outcome<PathBuf> {
        Ok(self.source()?.path(&Bars::default())?)
    }

    fn name(&self) -> Outcome<&OsStr> {
        match (&self.positional, &self.model, &self.hf_repo) {
            (Some(name), None, None) | (None, Some(name), None) | (None, None, Some(name)) => {
                Ok(name)
            }
            _ => Err(Failure::Usage(
                "give one model: a file, a folder or owner/repo".into(),
            )),
        }
    }

    pub fn metadata(&self) -> Outcome<Metadata> {
        let path = self.path()?;
        let mut metadata = match plan::is_plan(&path) {
            true => std::sync::Arc::unwrap_or_clone(Plan::open(&path)?.model.metadata),
            false => Gguf::open(&path)?.metadata,
        };
        self.overrides
            .overrides()
            .set_keys(&mut metadata, &Bars::default())?;
        Ok(metadata)
    }

    pub fn compile(&self, fuse: bool) -> Outcome<Compiled> {
        Ok(self.source()?.compile(fuse, &Bars::default())?)
    }
}

#[derive(clap::Args)]
pub struct TokenizerArgs {
    /// Split text as this `tokenizer.ggml.pre` does, whatever the model says
    #[arg(long, value_name = "NAME")]
    pub tokenizer_pre: Option<String>,
}

impl TokenizerArgs {
    pub fn load(&self, metadata: &Metadata) -> Outcome<Tokenizer> {
        Ok(load::tokenizer(
            metadata,
            self.tokenizer_pre.as_deref(),
            &Bars::default(),
        )?)
    }
}
