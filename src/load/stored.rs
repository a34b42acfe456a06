//! What the settings that are stored with a model mean: the same as in Ollama, wherever the front
//! end has not said otherwise.

use kiln_base::progress::Progress;
use kiln_base::{Error, Result, quoted};
use kiln_cpu::CpuOptions;
use kiln_engine::models;
use kiln_engine::plan::Attachments;
use kiln_engine::runtime::{DEFAULT_BATCH, DeviceChoice};
use kiln_engine::{Defaults, Overflow, Speculation};
use kiln_formats::gguf::Metadata;
use kiln_store::{LocatedModel, ModelSettings};
use kiln_text::{ChatTemplate, Message, StoredTemplate, sample};
use serde::Deserialize;

use super::LoadOptions;

/// A model from a download must not be able to ask for any amount of memory.
const MAX_BATCH: usize = 2048;

pub struct StoredModel {
    pub files: LocatedModel,
    /// A named model has these, and so has a plan that was compiled from one.
    pub settings: Option<ModelSettings>,
}

impl StoredModel {
    pub fn new(mut files: LocatedModel) -> Result<Self> {
        let mut settings = files.record.as_ref().map(|it| it.settings.clone());
        if let Some(kept) = Attachments::read(&files.path)? {
            let damaged = |_| {
                let path = files.path.display();
                Error::Plan(format!(
                    "the settings in {path} are damaged; run `kiln compile` again"
                ))
            };
            settings = Some(ModelSettings::deserialize(kept.settings).map_err(damaged)?);
            files.adapters = kept.adapters;
        }
        Ok(Self { files, settings })
    }

    /// What a plan of this model has to keep.
    pub fn attachments(&self) -> Option<Attachments> {
        Some(Attachments {
            settings: serde_json::json!(self.settings.as_ref()?),
            adapters: self.files.adapters.clone(),
        })
    }

    pub fn template(
        &self,
        metadata: &Metadata,
        progress: &dyn Progress,
    ) -> Result<Option<ChatTemplate>> {
        let Some(settings) = &self.settings else {
            return ChatTemplate::choose(metadata, StoredTemplate::default());
        };
        let renderer = settings.renderer.as_deref();
        if let Some(name) = renderer.filter(|it| !ChatTemplate::has_renderer(it, metadata)) {
            progress.notice(&format!(
                "warning: Kiln lacks Ollama's renderer {}, so the prompt may differ from Ollama's",
                quoted(name)
            ));
        }
        let forced = std::env::var("OLLAMA_GO_TEMPLATE")
            .ok()
            .filter(|it| !it.is_empty());
        let forced = forced.map(|it| !matches!(&*it.to_lowercase(), "0" | "f" | "false"));
        let stored = StoredTemplate {
            go: settings.template.as_deref(),
            renderer,
            // A built-in parser expects the replies to the template that it came with.
            uses_go: settings.parser.as_ref().map(|_| true).or(forced),
        };
        ChatTemplate::choose(metadata, stored)
    }

    /// Fills in what `options` leave unset.
    pub fn complete(
        &self,
        mut options: LoadOptions,
        metadata: &Metadata,
        progress: &dyn Progress,
    ) -> Result<LoadOptions> {
        // Only the front end's own context may exceed this, as with rescaled positions.
        let trained = models::trained_context(metadata).unwrap_or(usize::MAX);
        let recommended = match &self.settings {
            Some(settings) => {
                let unknown = Vec::from_iter(settings.unknown_parameters().into_iter().map(quoted));
                if !unknown.is_empty() {
                    let names = unknown.join(", ");
                    progress.notice(&format!(
                        "warning: like Ollama, Kiln does not apply the model's stored {names}"
                    ));
                }
                complete_defaults(&mut options.defaults, settings)?;
                complete_resources(&mut options, settings);
                let context = &mut options.settings.sizes.context;
                *context = context.or_else(|| stored_context(settings, trained, progress));
                sampling(settings, progress)
            }
            None => sample::Settings::from_metadata(metadata),
        };
        let (defaults, sizes) = (&mut options.defaults, &mut options.settings.sizes);
        defaults.sampling = std::mem::take(&mut defaults.sampling).or(&recommended);
        defaults.max_tokens.take_if(|count| *count == usize::MAX);
        defaults.system.take_if(|text| text.is_empty());
        let fallback = options.fallback_context.map(|it| it.min(trained));
        sizes.context = sizes.context.or(fallback);
        Ok(options)
    }
}

/// Finds what is wrong with the settings for a new model.
pub fn check_settings(settings: &ModelSettings) -> Result<()> {
    if let Some(Err(error)) = settings.template.as_deref().map(ChatTemplate::go) {
        let fault = error
            .cause()
            .map_or_else(|| error.to_string(), ToString::to_string);
        return Err(Error::Input(format!(
            "{fault}; give TEMPLATE in Go's syntax, or leave it out"
        )));
    }
    messages(settings)?;
    settings.sampling().try_for_each(|(name, value)| {
        let outcome = sample::Settings::default().set(name, &value.to_string());
        outcome.map_err(|error| Error::Input(format!("the model's parameter {error}")))
    })
}

fn stored_context(
    settings: &ModelSettings,
    trained: usize,
    progress: &dyn Progress,
) -> Option<usize> {
    let stored = settings.count("num_ctx").filter(|&count| count > 0)?;
    if stored > trained {
        progress.notice(&format!(
            "warning: the model's stored num_ctx of {stored} is over its trained length, so Kiln takes {trained}"
        ));
    }
    Some(stored.min(trained))
}

/// Ollama stores any number and runs with it, so none of them may keep a model from loading.
fn sampling(settings: &ModelSettings, progress: &dyn Progress) -> sample::Settings {
    // Ollama's defaults are llama.cpp's, but for these.
    let mut sampling = sample::Settings {
        top_p: Some(0.9),
        min_p: Some(0.0),
        ..sample::Settings::default()
    };
    for (name, value) in settings.sampling() {
        let number = value.as_f64().unwrap_or_default();
        // Ollama does not pass this value on, so it means off, and not the least that can be kept.
        if (name, number) == ("typical_p", 0.0) || sampling.set(name, &value.to_string()).is_ok() {
            continue;
        }
        // Ollama's runner clamps these.
        let nearest = match name {
            "top_p" | "min_p" => Some(number.clamp(0.0, 1.0)),
            "temperature" => Some(number.max(0.0)),
            _ => None,
        };
        let outcome = match nearest.filter(|it| sampling.set(name, &it.to_string()).is_ok()) {
            Some(nearest) => format!("counts as {nearest}"),
            None => "is ignored".into(),
        };
        progress.notice(&format!(
            "warning: the model's stored {name} of {value} is out of range, and {outcome}"
        ));
    }
    sampling
}

fn messages(settings: &ModelSettings) -> Result<Vec<Message>> {
    let messages = settings.messages.iter().map(Message::deserialize);
    messages.collect::<Result<_, _>>().map_err(|error| {
        let fault = quoted(&error.to_string());
        Error::Input(format!(
            "one of the model's messages is not valid: {fault}; give each a role and a content"
        ))
    })
}

fn complete_defaults(defaults: &mut Defaults, settings: &ModelSettings) -> Result<()> {
    // 0 is Go's value for a number that was never set.
    let limit = settings.count("num_predict").filter(|&count| count > 0);
    defaults.max_tokens = defaults.max_tokens.or(limit);
    defaults.system = defaults.system.take().or_else(|| settings.system.clone());
    defaults.messages = messages(settings)?;
    defaults.stored_stop = settings.stop();
    if let Some(value) = settings.parameters.get("num_keep") {
        // A negative number keeps the whole prompt, and no shift keeps more than half the context.
        defaults.keep = value.as_u64().map_or(usize::MAX, |count| count as usize);
        if let Overflow::Shift {
            keep: Some(keep @ 0),
        } = &mut defaults.overflow
        {
            *keep = defaults.keep;
        }
    }
    Ok(())
}

/// These options have no unset state, so one at its default counts as unset. `main_gpu` numbers
/// Ollama's devices, and `use_mmap` has no counterpart; neither changes an answer.
fn complete_resources(options: &mut LoadOptions, settings: &ModelSettings) {
    let count = |name| settings.count(name).filter(|&count| count > 0);
    let (sizes, devices) = (&mut options.settings.sizes, &mut options.devices);
    if let Some(tokens) = count("num_batch").filter(|_| sizes.step.tokens == DEFAULT_BATCH) {
        sizes.step.tokens = tokens.min(MAX_BATCH);
    }
    let (cpu, usual) = (&mut devices.cpu, CpuOptions::default_threads());
    if let Some(threads) =
        count("num_thread").filter(|_| [cpu.threads, cpu.batch_threads] == [usual; 2])
    {
        // The number was chosen for its author's computer.
        cpu.threads = threads.min(kiln_base::system::logical_cores());
        cpu.batch_threads = cpu.threads;
    }
    if devices.choice == DeviceChoice::Auto {
        let layers = &mut devices.placement.gpu_layers;
        *layers = layers.or(settings.count("num_gpu"));
    }
    let speculation = &mut options.settings.speculation;
    if let Some(most) =
        count("draft_num_predict").filter(|_| speculation.most == Speculation::default().most)
    {
        speculation.most = most.clamp(speculation.least.min(speculation.most), speculation.most);
    }
}
