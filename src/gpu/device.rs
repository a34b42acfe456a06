//! An open wgpu device, whose failures are errors.

use std::sync::Arc;

use bytemuck::Pod;
use kiln_backend::WeightCache;
use kiln_base::{Cause, Error, Result, one_line, parallel};
use wgpu::BufferUsages;

use super::adapter::Adapter;
use super::adapter_cache::AdapterCache;
use super::blueprint::ShaderModule;
use super::fault::{self, ErrorScope, FirstFault, GpuFault};
use super::matrix::{RowOrder, WeightShard};
use super::records::UNIFORM_BYTES;

/// What all the graphs on one wgpu device share.
pub struct Connection {
    raw: wgpu::Device,
    queue: wgpu::Queue,
    /// The first fault outside any error scope, such as the loss of the device.
    fault: FirstFault,
    pub weights: WeightCache<(RowOrder, WeightShard), wgpu::Buffer>,
}

/// One graph's use of a [`Connection`].
pub struct DeviceHandle {
    pub raw: wgpu::Device,
    pub queue: wgpu::Queue,
    pub connection: Arc<Connection>,
    pub name: String,
    /// The adapter, which says how kernels are compiled.
    adapter: Adapter,
    /// Whether the graph is still loading. Running out of staging memory loses a device, so a loss
    /// during loading counts as running out of memory.
    pub is_loading: bool,
    /// A description of the program's footprint, for the out-of-memory message.
    needs: String,
    /// The first fault that this graph's error scopes caught. It is kept apart so that a graph that
    /// fails to load leaves the others usable.
    fault: FirstFault,
    is_external: bool,
    /// Each callback that is still to come holds a clone.
    pending: Arc<()>,
}

pub struct Pipeline {
    pub raw: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

impl Connection {
    pub fn open(adapter: &Adapter) -> Result<Arc<Self>> {
        let fault = FirstFault::default();
        let (raw, queue) = match &adapter.external {
            Some(external) => (external.device.clone(), external.queue.clone()),
            None => request(adapter).inspect(|(raw, _)| fault::catch_all(raw, &fault))?,
        };
        let weights = WeightCache::default();
        Ok(Arc::new(Self {
            raw,
            queue,
            fault,
            weights,
        }))
    }
}

/// A browser would otherwise keep the memory until it collects its garbage.
#[cfg(target_family = "wasm")]
impl Drop for Connection {
    fn drop(&mut self) {
        self.raw.destroy();
    }
}

impl DeviceHandle {
    /// Opens a connection that nothing else uses.
    pub fn open(adapter: &Adapter, needs: String) -> Result<Self> {
        Ok(Self::on(Connection::open(adapter)?, adapter, needs))
    }

    pub fn on(connection: Arc<Connection>, adapter: &Adapter, needs: String) -> Self {
        Self {
            raw: connection.raw.clone(),
            queue: connection.queue.clone(),
            // If another graph has lost the device, loading less of this one is no remedy.
            is_loading: connection.fault.get().is_none(),
            connection,
            name: adapter.name(),
            adapter: adapter.clone(),
            needs,
            fault: FirstFault::default(),
            is_external: adapter.external.is_some(),
            pending: Arc::default(),
        }
    }

    /// Catches the errors of this thread's calls, for [`Self::check`] to see once it is dropped.
    /// An external device keeps its owner's handlers, so every use of it has to be under one of
    /// these.
    #[must_use]
    pub fn watch(&self) -> Option<ErrorScope> {
        (self.is_external || self.is_loading).then(|| ErrorScope::new(&self.raw, &self.fault))
    }

    /// Runs `work` under [`Self::watch`]. If the device has a fault, that is returned in place of
    /// any error from `work`, since it is the cause.
    pub fn watching<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let watch = self.watch();
        let result = work();
        drop(watch);
        self.check().and(result)
    }

    pub fn check(&self) -> Result<()> {
        let fault = self.fault.get().or(self.connection.fault.get());
        fault.map_or(Ok(()), |fault| Err(self.error(fault)))
    }

    /// Gives the device up, for a reason that wgpu did not report.
    pub fn lose(&self, reason: &str) -> Error {
        let lost = || {
            self.connection
                .fault
                .get_or_init(|| GpuFault::Lost(one_line(reason)))
        };
        self.error(self.fault.get().unwrap_or_else(lost))
    }

    fn error(&self, fault: &GpuFault) -> Error {
        let (gpu, needs, while_loading) = (self.name.clone(), self.needs.clone(), self.is_loading);
        Error::from(match fault {
            GpuFault::OutOfMemory => Cause::GpuOutOfMemory {
                gpu,
                needs,
                while_loading,
            },
            GpuFault::Lost(reason) => Cause::GpuLost {
                gpu,
                reason: if reason.is_empty() {
                    "no reason given"
                } else {
                    reason
                }
                .into(),
                needs,
                while_loading,
            },
            GpuFault::Refused(reason) => Cause::GpuRefused {
                gpu,
                reason: reason.clone(),
            },
        })
    }

    /// Waits for everything that has been submitted, and for every mapping.
    #[cfg(target_family = "wasm")]
    pub fn wait(&self) -> Result<()> {
        self.queue.on_submitted_work_done(self.callback());
        // A device that is lost settles all its promises.
        while Arc::strong_count(&self.pending) > 1 {
            crate::web::sleep();
        }
        self.check()
    }

    /// Waits for everything that has been submitted, and for every mapping.
    #[cfg(not(target_family = "wasm"))]
    pub fn wait(&self) -> Result<()> {
        use wgpu::wgt::PollType;

        // `wgpu::Device::poll` panics if the device is lost; the one beneath it returns an error.
        let core = self
            .raw
            .as_core()
            .expect("only native backends are enabled");
        let poll = |kind| {
            let polled = core.poll(kind);
            polled.map_err(|error| self.lose(&error.to_string()))?;
            self.check()
        };
        if !self.is_external {
            return poll(PollType::wait_indefinitely());
        }
        // A poll that waits holds a lock which the owner needs to present a frame. And the owner's
        // own polls may be the ones that finish Kiln's work, so only callbacks can tell the end.
        self.queue.on_submitted_work_done(self.callback());
        loop {
            poll(PollType::Poll)?;
            if Arc::strong_count(&self.pending) == 1 {
                return Ok(());
            }
            std::thread::sleep(std::time::Duration::from_micros(100));
        }
    }

    /// A callback that [`Self::wait`] waits for.
    fn callback(&self) -> impl FnOnce() + Send + use<> {
        let pending = self.pending.clone();
        move || {
            drop(pending);
            #[cfg(target_family = "wasm")]
            crate::web::wake();
        }
    }

    /// Lets the owner of an external device submit its frames between the parts of a long job.
    pub fn give_way(&self) -> Result<()> {
        match self.is_external {
            true => self.wait(),
            false => Ok(()),
        }
    }

    /// Maps the first `len` bytes by the next [`Self::wait`]. A mapping that fails shows when its
    /// range is asked for.
    pub fn map(&self, buffer: &wgpu::Buffer, mode: wgpu::MapMode, len: u64) {
        let done = self.callback();
        buffer.map_async(mode, ..len, move |_| done());
    }

    /// Creates a buffer of zeros.
    pub fn buffer(&self, bytes: usize, usage: BufferUsages) -> Result<wgpu::Buffer> {
        let descriptor = wgpu::BufferDescriptor {
            label: None,
            size: bytes as u64,
            usage,
            mapped_at_creation: false,
        };
        self.watching(|| Ok(self.raw.create_buffer(&descriptor)))
    }

    /// Compiles the modules on all cores, through the pipeline cache in `stored` where wgpu has
    /// such caches.
    pub fn pipelines(
        &self,
        modules: &[ShaderModule],
        stored: Option<&AdapterCache>,
    ) -> Result<Vec<Pipeline>> {
        let stored =
            stored.filter(|_| self.raw.features().contains(wgpu::Features::PIPELINE_CACHE));
        let old = stored.and_then(AdapterCache::pipelines);
        let descriptor = wgpu::PipelineCacheDescriptor {
            label: None,
            data: old.as_deref(),
            fallback: true,
        };
        // SAFETY: the data came from `get_data` below, for this adapter, as its checksum shows.
        let cache = stored.map(|_| unsafe { self.raw.create_pipeline_cache(&descriptor) });
        let pipelines = parallel::collect(modules.iter(), |module| {
            let _watch = self.watch();
            self.pipeline(module, cache.as_ref())
        });
        self.check()?;
        let pipelines = pipelines.into_iter().collect::<Result<_>>()?;
        if let (Some(stored), Some(new)) = (stored, cache.and_then(|cache| cache.get_data()))
            && new.len() != old.map_or(0, |old| old.len())
        {
            stored.set_pipelines(new);
        }
        Ok(pipelines)
    }

    /// Binds the header at the start of `inputs` as the uniform, and then the `storage` buffers.
    pub fn bind_group<'a>(
        &self,
        pipeline: &Pipeline,
        inputs: &'a wgpu::Buffer,
        storage: impl Iterator<Item = &'a wgpu::Buffer>,
    ) -> wgpu::BindGroup {
        let header = wgpu::BindingResource::Buffer(wgpu::BufferBinding {
            buffer: inputs,
            offset: 0,
            size: wgpu::BufferSize::new(UNIFORM_BYTES),
        });
        let resources = std::iter::once(header).chain(storage.map(wgpu::Buffer::as_entire_binding));
        let entry = |(binding, resource)| wgpu::BindGroupEntry { binding, resource };
        self.raw.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &pipeline.layout,
            entries: &(0..).zip(resources).map(entry).collect::<Vec<_>>(),
        })
    }

    pub fn encoder(&self) -> wgpu::CommandEncoder {
        self.raw.create_command_encoder(&Default::default())
    }

    /// Waits for the queue, and appends the first `len` bytes of a buffer that can be mapped.
    pub fn read<T: Pod>(&self, buffer: &wgpu::Buffer, len: usize, out: &mut Vec<T>) -> Result<()> {
        self.map(buffer, wgpu::MapMode::Read, len as u64);
        self.wait()?;
        let view = buffer.get_mapped_range(..len as u64);
        let view = view.map_err(|error| self.lose(&error.to_string()))?;
        out.extend_from_slice(bytemuck::cast_slice(&view));
        drop(view);
        buffer.unmap();
        Ok(())
    }

    fn shader(&self, module: &ShaderModule) -> Result<wgpu::ShaderModule> {
        let (label, source) = (Some(&module.name[..]), module.source.render());
        #[cfg(test)]
        let source = (self.adapter.emulation).map_or(source.clone(), |it| it.rewrite(&source));
        #[cfg(not(target_family = "wasm"))]
        if let Some(dialect) = self.adapter.dialect.filter(|_| !self.adapter.is_checked) {
            return self.mended_shader(module, &source, dialect);
        }
        // The standard asks for this directive, but naga cannot parse it.
        #[cfg(target_family = "wasm")]
        let source = match self.adapter.target().subgroups {
            Some(_) => format!("enable subgroups;\n{source}"),
            None => source,
        };
        let source = wgpu::ShaderSource::Wgsl(source.into());
        let descriptor = wgpu::ShaderModuleDescriptor { label, source };
        let checks = wgpu::ShaderRuntimeChecks::all(self.adapter.is_checked);
        // SAFETY: a `ShaderModule` is only ever generated from Kiln's templates, for a graph that
        // the typing rules accept. Its loops are bounded by those types and by a step's counts, none
        // of its divisors is zero, and its indices stay within buffers sized from the same types,
        // given a `CheckedStep`.
        Ok(unsafe { self.raw.create_shader_module_trusted(descriptor, checks) })
    }

    #[cfg(not(target_family = "wasm"))]
    fn mended_shader(
        &self,
        module: &ShaderModule,
        source: &str,
        dialect: crate::spirv::Dialect,
    ) -> Result<wgpu::ShaderModule> {
        let words =
            crate::spirv::translate(source, dialect).map_err(|report| Cause::InvalidKernel {
                name: module.name.clone(),
                report: one_line(&report),
            })?;
        let main = wgpu::PassthroughShaderEntryPoint {
            name: "main".into(),
            // Only Metal reads this.
            workgroup_size: (0, 0, 0),
        };
        let descriptor = wgpu::ShaderModuleDescriptorPassthrough {
            label: Some(&module.name),
            entry_points: vec![main].into(),
            spirv: Some(words.into()),
            ..Default::default()
        };
        // SAFETY: as above. naga has validated the module, and its bindings are those that
        // `module.writes` lists, from which the layout is made.
        Ok(unsafe { self.raw.create_shader_module_passthrough(descriptor) })
    }

    fn pipeline(
        &self,
        module: &ShaderModule,
        cache: Option<&wgpu::PipelineCache>,
    ) -> Result<Pipeline> {
        let label = Some(&module.name[..]);
        let uniform = (wgpu::BufferBindingType::Uniform, UNIFORM_BYTES);
        let storage = |&is_written: &bool| {
            // With a minimum binding size given, wgpu has nothing left to check at each dispatch.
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

        let shader = self.shader(module)?;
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
                cache,
            });
        Ok(Pipeline { raw, layout })
    }
}

fn request(adapter: &Adapter) -> Result<(wgpu::Device, wgpu::Queue)> {
    let descriptor = wgpu::DeviceDescriptor {
        required_features: adapter.features(),
        // SAFETY: the one experimental feature is cooperative matrices. Their shape is one that
        // the adapter lists, and the kernels use them in whole subgroups.
        experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
        required_limits: adapter.limits.clone(),
        // Everything is allocated once, so large spare blocks would only be wasted.
        memory_hints: wgpu::MemoryHints::MemoryUsage,
        ..Default::default()
    };
    #[cfg(any(target_os = "linux", target_os = "android", windows))]
    if !adapter.is_checked
        // SAFETY: the device is Kiln's alone, and `DeviceHandle::shader` says why its kernels are
        // within bounds.
        && let Some(opened) = unsafe { crate::unguarded::open(&adapter.raw, &descriptor) }
    {
        tracing::debug!("opened a Vulkan device without robust buffer access");
        return Ok(opened);
    }
    #[cfg(target_family = "wasm")]
    let raw = &crate::web::adapter().ok_or(Cause::NoGpu)?;
    #[cfg(not(target_family = "wasm"))]
    let raw = &adapter.raw;
    crate::block_on(raw.request_device(&descriptor)).map_err(|error| {
        Error::from(Cause::GpuUnavailable {
            gpu: adapter.name(),
            reason: one_line(&error.to_string()),
        })
    })
}
