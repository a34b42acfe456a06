//! The one way from a model's name to a running engine.
//!
//! The command, the server and the library each fill in a [`LoadOptions`], and call [`open`].

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use kiln_backend::CacheTypes;
use kiln_backend::conformance::Probe;
use kiln_base::progress::Progress;
use kiln_base::{Cause, Result};
use kiln_engine::compile::{Compiled, LoraAdapter, Overrides};
use kiln_engine::runtime::{DeviceOptions, DeviceSet};
use kiln_engine::{Defaults, Engine, EngineSettings, OpenedModel, Prompter, plan};
use kiln_formats::gguf::Metadata;
use kiln_store::Presets;
use kiln_text::{ChatTemplate, Tokenizer, sample};

/// Where a model's weights come from.
#[derive(Clone, Default)]
pub struct ModelSource {
    /// A file, a folder, one of Ollama's names, or a repository on the hub.
    pub name: OsString,
    /// Whether it is on the hub, even if a file has that name.
    pub from_hub: bool,
    /// The files of LoRA adapters, each with its scale.
    pub adapters: Vec<(PathBuf, f32)>,
    pub overrides: Overrides,
}

/// Everything that a front end can say about how a model is loaded and used.
#[derive(Clone)]
pub struct LoadOptions {
    pub model: ModelSource,
    /// A smaller model that guesses the next tokens.
    pub draft: Option<ModelSource>,
    pub fuse: bool,
    /// A pre-tokenizer and the source of a Jinja template, in place of the model's own.
    pub tokenizer_pre: Option<String>,
    pub template: Option<String>,
    /// What these leave unset comes from the settings that are stored with the model, and then from
    /// its metadata. An empty system message means none, and `usize::MAX` tokens mean no limit.
    pub defaults: Defaults,
    pub settings: EngineSettings,
    pub devices: DeviceOptions,
}

/// A model that is compiled, and whose weights are not loaded yet. A front end can still look at it
/// to size the context, or to make room for it.
pub struct PendingEngine {
    pub model: OpenedModel,
    pub settings: EngineSettings,
    devices: DeviceOptions,
}

impl LoadOptions {
    pub fn new(model: ModelSource, settings: EngineSettings, devices: DeviceOptions) -> Self {
        Self {
            model,
            draft: None,
            fuse: true,
            tokenizer_pre: None,
            template: None,
            defaults: Defaults::default(),
            settings,
            devices,
        }
    }
}

/// Finds the model, downloads or converts it if need be, and compiles it.
pub fn open(options: LoadOptions, progress: &dyn Progress) -> Result<PendingEngine> {
    let LoadOptions {
        model: source,
        draft,
        fuse,
        mut settings,
        devices,
        ..
    } = options;
    let template = options
        .template
        .as_deref()
        .map(ChatTemplate::new)
        .transpose()?;
    let compiled = source.compile(fuse, progress)?;
    let draft = draft.map(|draft| draft.compile(fuse, progress)?.generative());
    let metadata = &compiled.metadata;

    let presets = kiln_store::presets(&source.name, source.from_hub)?;
    if let Some(warning) = presets.warning() {
        progress.notice(&format!("warning: {warning}"));
    }
    settings.sizes.context = settings.sizes.context.or(presets.num_ctx);
    let own_template =
        || ChatTemplate::from_metadata(metadata)?.ok_or(Cause::NoChatTemplate.into());
    let prompter = Prompter {
        tokenizer: Arc::new(tokenizer(
            metadata,
            options.tokenizer_pre.as_deref(),
            progress,
        )?),
        template: template.map_or_else(own_template, Ok),
        defaults: complete(options.defaults, presets, metadata),
    };
    let model = OpenedModel {
        draft: draft.transpose()?,
        compiled,
        prompter,
    };
    Ok(PendingEngine {
        model,
        settings,
        devices,
    })
}

impl PendingEngine {
    /// Opens the devices, and loads the weights onto them.
    pub fn start(self, progress: &dyn Progress) -> Result<Engine> {
        let models = [&self.model.compiled].into_iter().chain(&self.model.draft);
        let devices = open_devices(
            self.devices,
            models,
            self.settings.sizes.cache_types,
            progress,
        )?;
        Engine::start(self.model, self.settings, devices, progress)
    }
}

impl ModelSource {
    pub fn new(name: impl Into<OsString>) -> Self {
        Self {
            name: name.into(),
            ..Self::default()
        }
    }

    /// Downloads or converts the model if need be.
    pub fn path(&self, progress: &dyn Progress) -> Result<PathBuf> {
        kiln_store::resolve(&self.name, self.from_hub, progress)
    }

    pub fn compile(&self, fuse: bool, progress: &dyn Progress) -> Result<Compiled> {
        // The adapters are opened first, so that a wrong one is reported before a long download.
        let open = |(path, scale): &(PathBuf, f32)| LoraAdapter::open(path, *scale);
        let adapters = self.adapters.iter().map(open).collect::<Result<_>>()?;
        let path = self.path(progress)?;
        tracing::debug!(?path, "compiling a model");
        plan::compile_or_open(&path, fuse, &self.overrides, progress)?.with_adapters(adapters)
    }
}

/// Opens the devices and checks them for `models`, with the GPUs' pipeline caches, tuning and check
/// results kept in the model store.
pub fn open_devices<'a>(
    mut options: DeviceOptions,
    models: impl IntoIterator<Item = &'a Compiled>,
    cache_types: CacheTypes,
    progress: &dyn Progress,
) -> Result<DeviceSet> {
    options.gpu_cache = kiln_store::gpu_folder();
    let graphs = models.into_iter().map(|model| &model.program.graph);
    DeviceSet::open(&options, &Probe::new(graphs, cache_types), progress)
}

pub fn tokenizer(
    metadata: &Metadata,
    pre: Option<&str>,
    progress: &dyn Progress,
) -> Result<Tokenizer> {
    let tokenizer = Tokenizer::new(metadata, pre)?;
    if let Some(cause) = tokenizer.warning() {
        progress.warn(cause);
    }
    Ok(tokenizer)
}

fn complete(given: Defaults, stored: Presets<sample::Settings>, metadata: &Metadata) -> Defaults {
    let stored_limit = stored.num_predict.and_then(|count| count.try_into().ok());
    Defaults {
        sampling: (given.sampling.or(&stored.sampling))
            .or(&sample::Settings::from_metadata(metadata)),
        max_tokens: (given.max_tokens.or(stored_limit)).filter(|&count| count < usize::MAX),
        stop: [given.stop, stored.stop].concat(),
        system: given
            .system
            .or(stored.system)
            .filter(|text| !text.is_empty()),
        ..given
    }
}
