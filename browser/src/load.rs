//! From the worker's files to an engine. There is no store here, so this stands in for the loader.

use std::path::Path;
use std::sync::Arc;

use kiln_backend::conformance::Probe;
use kiln_base::progress::Progress;
use kiln_base::{Cause, Error, Result, quoted};
use kiln_cpu::CpuOptions;
use kiln_engine::compile::Compiled;
use kiln_engine::runtime::{DeviceOptions, DeviceSet, Sizes};
use kiln_engine::{Defaults, Engine, EngineSettings, OpenedModel, Prompter, Worker, models};
use kiln_formats::gguf::{ByteSource, Gguf};
use kiln_text::{ChatTemplate, StoredTemplate, Tokenizer, sample};
use serde::Deserialize;

use crate::console::Console;
use crate::host::HostFile;

/// A page cannot learn how much memory there is, so it starts with a modest context.
const DEFAULT_CONTEXT: usize = 4096;
const PARALLEL: usize = 4;
const HOST_CACHE_BYTES: usize = 128 << 20;
/// The largest block that a 32-bit memory can hand out. All the CPU's weights are one, and so is
/// a table that stays on the host.
const MAX_BLOCK_BYTES: usize = isize::MAX as usize;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LoadOrder {
    files: Vec<FileInfo>,
    device: String,
    context: Option<usize>,
    chat_template: Option<String>,
    has_relaxed_simd: bool,
}

#[derive(Deserialize)]
struct FileInfo {
    name: String,
    size: u64,
}

impl LoadOrder {
    pub fn name(&self) -> &str {
        self.files[0].name.trim_end_matches(".gguf")
    }

    pub fn open(&self) -> Result<Gguf> {
        let gguf = Gguf::stream(Path::new(&self.files[0].name), |name| {
            let index = (self.files.iter()).position(|it| Path::new(&it.name) == name)?;
            let size = self.files[index].size;
            Some(Box::new(HostFile { index, size }) as Box<dyn ByteSource>)
        })?;
        match (self.files.iter()).find(|it| gguf.paths().all(|part| part != it.name.as_str())) {
            Some(FileInfo { name, .. }) => Err(Error::Input(format!(
                "{name} is not a part of {}; give only the model's own files",
                self.name()
            ))),
            None => Ok(gguf),
        }
    }

    pub fn start(&self, gguf: Gguf) -> Result<(Engine, Worker)> {
        if let Some(table) = gguf
            .tensors()
            .iter()
            .find(|it| it.bytes() > MAX_BLOCK_BYTES)
        {
            return Err(Error::Device(format!(
                "the tensor {} has over 2 GiB, which a browser cannot hold; use a smaller quantisation",
                quoted(&table.name)
            )));
        }
        let compiled = Compiled::new(gguf, true)?.generative()?;
        let prompter = self.prompter(&compiled)?;
        let trained = models::trained_context(&compiled.metadata)?;
        let sizes = Sizes {
            context: self.context.or(Some(trained.min(DEFAULT_CONTEXT))),
            caps_context: self.context.is_none(),
            sequences: PARALLEL,
            ..Sizes::default()
        };
        let probe = Probe::new([&compiled.program.graph], sizes.cache_types);
        let devices = DeviceSet::open(&self.devices(), &probe, &Console)?;
        if devices.gpus().is_empty() && sizes.memory(&compiled).weights > MAX_BLOCK_BYTES {
            return Err(Error::Device(format!(
                "{} has over 2 GiB of weights, which a browser cannot run on the CPU; use a \
                 browser with WebGPU, or a smaller model",
                self.name()
            )));
        }
        let settings = EngineSettings {
            queue: usize::MAX,
            host_cache: HOST_CACHE_BYTES,
            ..EngineSettings::new(sizes)
        };
        let model = OpenedModel {
            compiled,
            draft: None,
            prompter,
        };
        Engine::load(model, settings, devices, &Console)
    }

    fn prompter(&self, Compiled { metadata, .. }: &Compiled) -> Result<Prompter> {
        let tokenizer = Tokenizer::new(metadata, None)?;
        tokenizer.warning().inspect(|cause| Console.warn(cause));
        let template = match &self.chat_template {
            Some(source) => Ok(ChatTemplate::new(source)?),
            None => ChatTemplate::choose(metadata, StoredTemplate::default())
                .and_then(|own| own.ok_or(Cause::NoChatTemplate.into())),
        };
        Ok(Prompter {
            tokenizer: Arc::new(tokenizer),
            template,
            defaults: Defaults {
                sampling: sample::Settings::from_metadata(metadata),
                ..Defaults::default()
            },
            media: Default::default(),
        })
    }

    fn devices(&self) -> DeviceOptions {
        let mut cpu = CpuOptions::with_threads(1);
        if !self.has_relaxed_simd {
            cpu.tier = "simd128".parse().expect("every browser has it");
        }
        let choice = self.device.parse().expect("the package has checked it");
        DeviceOptions::new(choice, cpu)
    }
}

/// The package's [`kiln_base::Remedies`], which name the options of `load`.
pub fn remedy(cause: &Cause) -> Option<String> {
    use Cause::*;
    let fixed = match cause {
        PromptTooLong { can_grow: true, .. } => {
            "shorten it, or load the model with a larger `context`"
        }
        CacheFull | CacheTooSmall => "load the model with a larger `context`",
        OutOfMemory { .. } | GpuOutOfMemory { .. } => "use a smaller model, or a smaller `context`",
        WeightsNotResident => "use a smaller model",
        NoGpu => "use a browser that has WebGPU and JSPI, or leave `device` out to run on the CPU",
        GpuLost { .. } => "load the model again",
        NoChatTemplate | UnusableTemplate { .. } => {
            "give one as `chatTemplate`, or use `completions.create`"
        }
        NoProjector { .. } => "give only text, since a browser loads none",
        _ => return None,
    };
    Some(fixed.into())
}
