//! An open device, whose failures are errors. By default wgpu panics at them.

use std::sync::{Arc, OnceLock};

use wgpu::BufferUsages;

use super::Adapter;
use super::blueprint::Module;
use super::records::UNIFORM_BYTES;
use crate::error::{Error, Result, one_line};

pub struct Device {
    pub raw: wgpu::Device,
    pub queue: wgpu::Queue,
    name: String,
    is_checked: bool,
    /// What the program takes, for the message if that is too much.
    needs: String,
    /// The first thing that went wrong. Nothing that the device gives afterwards is trusted.
    fault: Arc<OnceLock<Fault>>,
}

enum Fault {
    OutOfMemory,
    Lost(String),
    Refused(String),
}

pub struct Pipeline {
    pub raw: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

impl Device {
    pub fn open(adapter: &Adapter, needs: String) -> Result<Self> {
        let name = adapter.raw.get_info().name;
        let request = adapter.raw.request_device(&wgpu::DeviceDescriptor {
            required_features: adapter.features,
            required_limits: adapter.limits.clone(),
            // Everything is allocated once, so large spare blocks would only be wasted.
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        });
        let (raw, queue) = pollster::block_on(request).map_err(|error| {
            let cause = one_line(&error.to_string());
            Error::Device(format!(
                "cannot open {name}: {cause}; update its driver, or use --device cpu"
            ))
        })?;

        // Error scopes belong to one thread, and loading uses many.
        let fault = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (fault.clone(), fault.clone());
        raw.on_uncaptured_error(Arc::new(move |error| {
            on_error.get_or_init(|| match error {
                wgpu::Error::OutOfMemory { .. } => Fault::OutOfMemory,
                other => Fault::Refused(one_line(&other.to_string())),
            });
        }));
        raw.set_device_lost_callback(move |_, message| {
            on_loss.get_or_init(|| Fault::Lost(one_line(&message)));
        });
        let is_checked = adapter.is_checked;
        Ok(Self {
            raw,
            queue,
            name,
            is_checked,
            needs,
            fault,
        })
    }

    pub fn check(&self) -> Result<()> {
        self.fault
            .get()
            .map_or(Ok(()), |fault| Err(self.error(fault)))
    }

    /// Gives the device up, for a reason that wgpu did not report.
    pub fn lose(&self, reason: &str) -> Error {
        self.error(self.fault.get_or_init(|| Fault::Lost(one_line(reason))))
    }

    fn error(&self, fault: &Fault) -> Error {
        let Self { name, needs, .. } = self;
        Error::Device(match fault {
            Fault::OutOfMemory => format!(
                "{name} has too little memory for {needs}; lower the context with -c, take a \
                 smaller quantisation, or use --device cpu"
            ),
            Fault::Lost(reason) => {
                let reason = if reason.is_empty() {
                    "no reason given"
                } else {
                    reason
                };
                format!(
                    "{name} stopped working ({reason}) with {needs}; start again, with a lower -c \
                     or with --device cpu"
                )
            }
            Fault::Refused(reason) => {
                format!(
                    "{name} refused a command ({reason}); update its driver, or use --device cpu"
                )
            }
        })
    }

    /// Waits for everything that has been submitted.
    pub fn wait(&self) -> Result<()> {
        // `wgpu::Device::poll` panics if the device is lost; the one beneath it returns an error.
        let core = self
            .raw
            .as_core()
            .expect("only native backends are enabled");
        let wait = wgpu::wgt::PollType::wait_indefinitely();
        core.poll(wait)
            .map_err(|error| self.lose(&error.to_string()))?;
        self.check()
    }

    /// A buffer of zeros.
    pub fn buffer(&self, bytes: usize, usage: BufferUsages) -> Result<wgpu::Buffer> {
        let buffer = self.raw.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: bytes as u64,
            usage,
            mapped_at_creation: false,
        });
        self.check().map(|()| buffer)
    }

    pub fn pipeline(&self, module: &Module) -> Pipeline {
        let label = Some(&module.name[..]);
        let uniform = (wgpu::BufferBindingType::Uniform, UNIFORM_BYTES);
        let storage = |&is_written: &bool| {
            // With a least size given, wgpu has nothing left to check at each dispatch.
            (
                wgpu::BufferBindingType::Storage {
                    read_only: !is_written,
                },
                16,
            )
        };
        let types = std::iter::once(uniform).chain(module.writes.iter().map(storage));
        let entry = |(binding, (ty, bytes))| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty,
                has_dynamic_offset: false,
                min_binding_size: wgpu::BufferSize::new(bytes),
            },
            count: None,
        };
        let entries = &(0..).zip(types).map(entry).collect::<Vec<_>>();
        let layout = (self.raw)
            .create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries });

        let source = wgpu::ShaderSource::Wgsl(module.source.render().into());
        let descriptor = wgpu::ShaderModuleDescriptor { label, source };
        let checks = wgpu::ShaderRuntimeChecks::all(self.is_checked);
        // SAFETY: a `Module` is only ever generated from Kiln's templates, for a graph that the
        // typing rules accept. Its loops are bounded by those types and by a step's counts, none of
        // its divisors is zero, and its indices stay within buffers sized from the same types,
        // given a step that has passed `RecordWriter::check`.
        let shader = unsafe { self.raw.create_shader_module_trusted(descriptor, checks) };

        let pipeline_layout = self
            .raw
            .create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                label,
                bind_group_layouts: &[Some(&layout)],
                immediate_size: 0,
            });
        let raw = self
            .raw
            .create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label,
                layout: Some(&pipeline_layout),
                module: &shader,
                entry_point: Some("main"),
                compilation_options: wgpu::PipelineCompilationOptions {
                    constants: &[],
                    zero_initialize_workgroup_memory: false,
                },
                cache: None,
            });
        Pipeline { raw, layout }
    }
}
