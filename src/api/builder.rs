//! How a model is loaded.

use std::fmt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use kiln_base::Result;
use kiln_base::progress::Progress;
use kiln_engine::runtime::{self, DeviceChoice, Runtime, Sizes};
use kiln_engine::{Engine, Prompter, Settings, models, plan};
use kiln_text::{ChatTemplate, Tokenizer, sample};

use super::{Error, Model};

/// What a model runs on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// The best real GPU, with what does not fit on the CPU; or the CPU, if there is none.
    #[default]
    Auto,
    /// The CPU alone.
    Cpu,
    /// The GPU with this number in `kiln devices`, even a software one. 0 is the best.
    Gpu(usize),
}

/// How the rows of a text's tokens become one vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pooling {
    /// Their mean.
    Mean,
    /// The first token's.
    Cls,
    /// The last token's.
    Last,
}

/// How a model is loaded, from [`Model::builder`]. Each method names the `kiln` command's flag.
///
/// ```
/// use kiln::{Device, Model};
///
/// # let path = "tests/data/zoo/llama.gguf";
/// let model = Model::builder(path).device(Device::Cpu).context(1024).load()?;
/// assert_eq!(model.context(), 1024);
/// # Ok::<_, kiln::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct ModelBuilder {
    name: PathBuf,
    device: DeviceChoice,
    threads: Option<usize>,
    context: Option<usize>,
    gpu_layers: Option<usize>,
    parallel: usize,
    embeddings: bool,
    pooling: Option<models::Pooling>,
    template: Option<String>,
    notices: Notices,
}

#[derive(Clone)]
struct Notices(Arc<dyn Fn(&str) + Send + Sync>);

impl ModelBuilder {
    pub(super) fn new(name: &Path) -> Self {
        Self {
            name: name.into(),
            device: DeviceChoice::Auto,
            threads: None,
            context: None,
            gpu_layers: None,
            parallel: Settings::DEFAULT_PARALLEL,
            embeddings: false,
            pooling: None,
            template: None,
            notices: Notices(Arc::new(|_| {})),
        }
    }

    /// What it runs on (`--device`).
    pub fn device(mut self, device: Device) -> Self {
        self.device = match device {
            Device::Auto => DeviceChoice::Auto,
            Device::Cpu => DeviceChoice::Cpu,
            Device::Gpu(index) => DeviceChoice::Gpus(vec![index]),
        };
        self
    }

    /// Runs it on a device that the program already has, which came from `adapter`.
    ///
    /// Kiln keeps within the device's limits and features, and is fastest with the adapter's limits,
    /// `SUBGROUP` and `SHADER_F16`. What does not fit goes to the CPU. See `examples/own_device.rs`.
    ///
    /// The device's error handlers stay as they are. Kiln submits and polls from threads of its own,
    /// and wgpu may run the program's `map_async` and `on_submitted_work_done` callbacks there. Those
    /// must not wait for Kiln, and a wgpu error inside one fails the model.
    #[cfg(feature = "gpu")]
    pub fn wgpu(
        mut self,
        adapter: &wgpu::Adapter,
        device: &wgpu::Device,
        queue: &wgpu::Queue,
    ) -> Self {
        self.device = DeviceChoice::External(kiln_gpu::ExternalDevice {
            adapter: adapter.clone(),
            device: device.clone(),
            queue: queue.clone(),
        });
        self
    }

    /// How many threads compute on the CPU, from 1 to 1,024 (`-t`). By default, one for each core.
    pub fn threads(mut self, count: usize) -> Self {
        self.threads = Some(count);
        self
    }

    /// The most tokens of a prompt and its reply together (`-c`); 0 is all that the model was
    /// trained for. By default it is that up to 32,768, or less if memory is short.
    pub fn context(mut self, tokens: usize) -> Self {
        self.context = Some(tokens);
        self
    }

    /// Puts so many of the last layers on the GPU, and the rest on the CPU (`-ngl`).
    pub fn gpu_layers(mut self, count: usize) -> Self {
        self.gpu_layers = Some(count);
        self
    }

    /// The most replies that are computed at once, from 1 to 256 (`-np`). By default 8; others wait.
    pub fn parallel(mut self, count: usize) -> Self {
        self.parallel = count;
        self
    }

    /// Lets a model that generates text embed it too, for a second copy of its weights
    /// (`--embeddings`). An embedding model does without.
    pub fn embeddings(mut self, wanted: bool) -> Self {
        self.embeddings = wanted;
        self
    }

    /// How it embeds, in place of what its file says, or if that says nothing (`--pooling`).
    pub fn pooling(mut self, pooling: Pooling) -> Self {
        self.pooling = Some(match pooling {
            Pooling::Mean => models::Pooling::Mean,
            Pooling::Cls => models::Pooling::Cls,
            Pooling::Last => models::Pooling::Last,
        });
        self
    }

    /// A Jinja template to use in place of the model's (`--chat-template`).
    pub fn chat_template(mut self, source: impl Into<String>) -> Self {
        self.template = Some(source.into());
        self
    }

    /// Receives what the command would print while it loads, such as where the layers went, on the
    /// thread that calls [`Self::load`]. Kiln prints nothing itself.
    pub fn on_notice(mut self, notice: impl Fn(&str) + Send + Sync + 'static) -> Self {
        self.notices = Notices(Arc::new(notice));
        self
    }

    /// Finds, compiles and loads the model.
    pub fn load(self) -> Result<Model, Error> {
        within(
            "threads",
            self.threads.unwrap_or(1),
            kiln_cpu::CpuOptions::MOST_THREADS,
        )?;
        within("parallel", self.parallel, Settings::MOST_PARALLEL)?;
        let mut model = self.open().map_err(Error::of)?;
        let template = match &self.template {
            Some(source) => Ok(Some(ChatTemplate::new(source).map_err(Error::input)?)),
            // A model whose own template is broken can still continue a text.
            None => ChatTemplate::from_metadata(&model.compiled.metadata).map_err(Error::of),
        };
        let missing = "the model has no chat template; give one when it is loaded, or give a text";
        let template = template.and_then(|found| found.ok_or_else(|| Error::input(missing)));
        let no_chat = template.as_ref().err().cloned();
        model.prompter.template = template.ok();
        let engine = self.start(model).map_err(Error::of)?;
        Ok(Model { engine, no_chat })
    }

    fn open(&self) -> Result<kiln_engine::Model> {
        let name = self.name.as_os_str();
        let path = kiln_store::resolve(name, false, &self.notices)?;
        let compiled = plan::compile_or_open(&path, true, &self.notices)?;
        let (presets, tokenizer) = (
            kiln_store::presets(name, false)?,
            Tokenizer::new(&compiled.metadata, None)?,
        );
        tokenizer
            .warning()
            .inspect(|cause| self.notices.warn(cause));
        if let Some(warning) = presets.warning() {
            self.notices.notice(&format!("warning: {warning}"));
        }
        let mut defaults = crate::load::defaults(presets);
        defaults.sampling =
            (defaults.sampling).or(&sample::Settings::from_metadata(&compiled.metadata));
        Ok(kiln_engine::Model {
            compiled,
            draft: None,
            prompter: Prompter {
                tokenizer: Arc::new(tokenizer),
                template: None,
                defaults,
            },
        })
    }

    fn start(&self, model: kiln_engine::Model) -> Result<Engine> {
        let settings = Settings {
            queue: usize::MAX,
            embeddings: self.embeddings,
            pooling: self.pooling,
            ..Settings::new(Sizes {
                context: self.context.or(model.prompter.defaults.context),
                sequences: self.parallel,
                ..Sizes::default()
            })
        };
        let device = self.open_device()?;
        Engine::start(model, settings, |model, sizes| {
            Ok((Runtime::load(model, &device, sizes)?, device.to_string()))
        })
    }

    fn open_device(&self) -> Result<runtime::Device> {
        let choice = match self.gpu_layers {
            Some(0) => DeviceChoice::Cpu,
            _ => self.device.clone(),
        };
        let threads = self
            .threads
            .unwrap_or_else(kiln_cpu::CpuOptions::default_threads);
        let mut device =
            runtime::Device::open(choice, kiln_cpu::CpuOptions::with_threads(threads))?;
        device.progress = Rc::new(self.notices.clone());
        device.options.gpu_layers = self.gpu_layers;
        device.options.fits &= self.gpu_layers.is_none();
        #[cfg(feature = "gpu")]
        let device = device.prepared(Default::default(), kiln_store::gpu_folder().as_deref())?;
        Ok(device)
    }
}

fn within(name: &str, count: usize, most: usize) -> Result<(), Error> {
    match (1..=most).contains(&count) {
        true => Ok(()),
        false => Err(Error::input(format!(
            "{name} cannot be {count}; use 1 to {most}"
        ))),
    }
}

impl Progress for Notices {
    fn notice(&self, text: &str) {
        (self.0)(text);
    }
}

impl fmt::Debug for ModelBuilder {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        (f.debug_struct("ModelBuilder").field("name", &self.name)).finish_non_exhaustive()
    }
}
