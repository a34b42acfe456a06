//! How a model is loaded.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use kiln_base::progress::Progress;
use kiln_cpu::CpuOptions;
use kiln_engine::runtime::{DeviceChoice, DeviceOptions, Sizes};
use kiln_engine::{EngineSettings, models};

use super::{Error, Model};
use crate::load::{self, LoadOptions, ModelSource};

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
    options: LoadOptions,

    notices: Notices,
}

#[derive(Clone)]
struct Notices(Arc<dyn Fn(&str) + Send + Sync>);

impl ModelBuilder {
    pub(super) fn new(name: &Path) -> Self {
        let sizes = Sizes {
            sequences: EngineSettings::DEFAULT_PARALLEL,
            ..Sizes::default()
        };
        let settings = EngineSettings {
            queue: usize::MAX,
            ..EngineSettings::new(sizes)
        };
        let cpu = CpuOptions::with_threads(CpuOptions::default_threads());
        let devices = DeviceOptions::new(DeviceChoice::Auto, cpu);
        Self {
            options: LoadOptions::new(ModelSource::new(name), settings, devices),

            notices: Notices(Arc::new(|_| {})),
        }
    }

    /// What it runs on (`--device`).
    pub fn device(mut self, device: Device) -> Self {
        self.options.devices.choice = match device {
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
        self.options.devices.choice = DeviceChoice::External(kiln_gpu::ExternalDevice {
            adapter: adapter.clone(),
            device: device.clone(),
            queue: queue.clone(),
        });
        self
    }

    /// How many threads compute on the CPU, from 1 to 1,024 (`-t`). By default, one for each core.
    pub fn threads(mut self, count: usize) -> Self {
        self.options.devices.cpu = CpuOptions::with_threads(count);
        self
    }

    /// The most tokens of a prompt and its reply together (`-c`); 0 is all that the model was
    /// trained for. By default it is that up to 32,768, or less if memory is short.
    pub fn context(mut self, tokens: usize) -> Self {
        self.options.settings.sizes.context = Some(tokens);
        self
    }

    /// Puts so many of the last layers on the GPU, and the rest on the CPU (`-ngl`).
    pub fn gpu_layers(mut self, count: usize) -> Self {
        self.options.devices.placement.gpu_layers = Some(count);
        self
    }

    /// The most replies that are computed at once, from 1 to 256 (`-np`). By default 8; others wait.
    pub fn parallel(mut self, count: usize) -> Self {
        self.options.settings.sizes.sequences = count;
        self
    }

    /// Lets a model that generates text embed it too, with the same copy of its weights
    /// (`--embeddings`). An embedding model does without.
    pub fn embeddings(mut self, wanted: bool) -> Self {
        self.options.settings.embeddings = wanted;
        self
    }

    /// How it embeds, in place of what its file says, or if that says nothing (`--pooling`).
    pub fn pooling(mut self, pooling: Pooling) -> Self {
        self.options.settings.pooling = Some(match pooling {
            Pooling::Mean => models::Pooling::Mean,
            Pooling::Cls => models::Pooling::Cls,
            Pooling::Last => models::Pooling::Last,
        });
        self
    }

    /// A Jinja template to use in place of the model's (`--chat-template`).
    pub fn chat_template(mut self, source: impl Into<String>) -> Self {
        self.options.template = Some(source.into());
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
        let Self { options, notices } = self;
        within(
            "threads",
            options.devices.cpu.threads,
            CpuOptions::MOST_THREADS,
        )?;
        within(
            "parallel",
            options.settings.sizes.sequences,
            EngineSettings::MOST_PARALLEL,
        )?;
        let pending = load::open(options, &notices).map_err(|error| match error.cause() {
            // The model's own template fails only when a chat needs it, so this is the caller's.
            Some(kiln_base::Cause::UnusableTemplate { .. }) => Error::input(error),
            _ => Error::of(error),
        })?;
        let engine = pending.start(&notices);
        Ok(Model {
            engine: engine.map_err(Error::of)?,
        })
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
        (f.debug_struct("ModelBuilder")
            .field("name", &self.options.model.name))
        .finish_non_exhaustive()
    }
}
