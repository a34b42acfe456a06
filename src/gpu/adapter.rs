//! The GPUs that this machine has.

use std::path::Path;

use kiln_backend::AdapterInfo;
use kiln_base::{Cause, Error, Result};
use wgpu::{Backend, CooperativeScalarType, DeviceType, Features};

use super::adapter_cache::AdapterCache;
use super::native::{self, Dialect};
use super::target::{Class, GpuTarget, Matrices};
use super::tiers::{Tier, TierChoice, Tiers};

#[derive(Clone, Debug)]
pub struct Adapter {
    pub(super) raw: wgpu::Adapter,
    /// The limits that a device is opened with: all that the adapter has, unless a test asks for
    /// less.
    pub(super) limits: wgpu::Limits,
    /// The features that a device can have.
    pub(super) offered: Features,
    /// The application's own device, which is used in place of opening one.
    pub(super) external: Option<ExternalDevice>,
    /// The optional tiers that are in use.
    pub(super) tiers: Tiers,
    /// Whether kernels get wgpu's runtime checks.
    pub(super) is_checked: bool,
    /// If kernels go to the driver as SPIR-V that Kiln has mended, the SPIR-V that it takes.
    pub(super) dialect: Option<Dialect>,
    /// Whether it is an integrated GPU whose buffers can also be in the host's heap.
    pub(super) uses_host_heap: bool,
    pub(super) cache: Option<AdapterCache>,
    #[cfg(test)]
    pub(super) emulation: Option<crate::tests::Emulation>,
}

/// A wgpu device that the application has opened, and goes on using itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExternalDevice {
    pub adapter: wgpu::Adapter,
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
}

/// The kinds of adapter with their names, best first.
const KINDS: [(DeviceType, &str); 5] = [
    (DeviceType::DiscreteGpu, "discrete"),
    (DeviceType::IntegratedGpu, "integrated"),
    (DeviceType::VirtualGpu, "virtual"),
    (DeviceType::Other, "other"),
    (DeviceType::Cpu, "software"),
];

const MATRICES: Features = Features::EXPERIMENTAL_COOPERATIVE_MATRIX;

const FEATURES: [(Features, &str); 4] = [
    (Features::SUBGROUP, "subgroups"),
    (Features::SHADER_F16, "f16"),
    (MATRICES, "cooperative-matrices"),
    (Features::TIMESTAMP_QUERY, "timestamps"),
];

/// The adapters that can run core WebGPU's compute shaders, best first.
pub fn adapters() -> Vec<Adapter> {
    #[cfg(target_family = "wasm")]
    let found = crate::web::adapter();
    #[cfg(not(target_family = "wasm"))]
    let found = of_every_api();
    let mut adapters: Vec<_> = found
        .into_iter()
        .map(|raw| Adapter::new(raw, None))
        .collect();
    adapters.retain(Adapter::has_core_limits);
    adapters.sort_by_key(Adapter::rank);
    adapters
}

#[cfg(not(target_family = "wasm"))]
fn of_every_api() -> Vec<wgpu::Adapter> {
    if wgpu::Instance::enabled_backend_features().is_empty() {
        return Vec::new();
    }
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    // A debug build would otherwise load the driver's validation layers.
    descriptor.flags = wgpu::InstanceFlags::empty();
    let instance = wgpu::Instance::new(descriptor.with_env());
    crate::block_on(instance.enumerate_adapters(wgpu::Backends::all()))
}

impl Adapter {
    fn new(raw: wgpu::Adapter, external: Option<ExternalDevice>) -> Self {
        let device = external.as_ref().map(|external| &external.device);
        let native = native::ask(&raw);
        let offered = device.map_or_else(|| raw.features(), wgpu::Device::features);
        #[cfg(target_family = "wasm")]
        let offered = offered | crate::web::further_features();
        let mut adapter = Self {
            limits: device.map_or_else(|| raw.limits(), wgpu::Device::limits),
            offered,
            external,
            tiers: Tiers::default(),
            is_checked: false,
            dialect: (native.dialect).filter(|_| offered.contains(Features::PASSTHROUGH_SHADERS)),
            uses_host_heap: native.host_bytes > 0
                && offered.contains(Features::MAPPABLE_PRIMARY_BUFFERS),
            cache: None,
            #[cfg(test)]
            emulation: None,
            raw,
        };
        let is_emulated = !native.has_fast_int8;
        adapter.tiers = (adapter.possible_tiers()).without(is_emulated.then_some(Tier::Int8));
        adapter
    }

    pub fn external(external: ExternalDevice) -> Result<Self> {
        let adapter = Self::new(external.adapter.clone(), Some(external));
        match adapter.has_core_limits() {
            true => Ok(adapter),
            false => Err(Error::Device(
                "the device's limits are below WebGPU's; open it with the adapter's limits".into(),
            )),
        }
    }

    pub fn switched(self, choice: TierChoice) -> Result<Self> {
        let possible = self.possible_tiers();
        let tiers = match choice {
            TierChoice::Auto => self.tiers,
            TierChoice::Without(tiers) => self.tiers.without(tiers.iter()),
            TierChoice::Only(tiers) => tiers,
            TierChoice::All => possible,
        };
        match tiers.iter().find(|&tier| !possible.has(tier)) {
            None => Ok(Self { tiers, ..self }),
            Some(tier) => Err(Cause::GpuLacksFeature {
                gpu: self.name(),
                feature: tier.name(),
                available: possible.to_string(),
            }
            .into()),
        }
    }

    /// Keeps its compiled pipelines, its tuning and the outcome of its self-check in `folder`.
    pub fn with_cache(self, folder: Option<&Path>) -> Self {
        let cache = folder.map(|folder| AdapterCache::new(folder, self.key()));
        Self { cache, ..self }
    }

    fn has_core_limits(&self) -> bool {
        let needs = |limits: &wgpu::Limits| {
            [
                limits.max_storage_buffers_per_shader_stage,
                limits.max_compute_workgroup_storage_size,
                limits.max_compute_invocations_per_workgroup,
                limits.max_compute_workgroup_size_x,
            ]
        };
        let mut pairs = needs(&self.limits)
            .into_iter()
            .zip(needs(&wgpu::Limits::default()));
        pairs.all(|(has, core)| has >= core)
    }

    fn reported(&self) -> wgpu::AdapterInfo {
        let info = self.raw.get_info();
        #[cfg(target_family = "wasm")]
        let info = crate::web::completed(info);
        info
    }

    /// Its place in [`KINDS`].
    fn rank(&self) -> usize {
        let kind = self.reported().device_type;
        let place = KINDS.iter().position(|(other, _)| *other == kind);
        place.expect("every kind is listed")
    }

    pub fn name(&self) -> String {
        self.reported().name
    }

    /// Identifies the adapter, its driver and Kiln's version. Cached tuning and check results are
    /// valid for as long as this stays the same.
    pub fn key(&self) -> String {
        let AdapterInfo {
            name, api, driver, ..
        } = self.info();
        let (version, subgroup) = (env!("CARGO_PKG_VERSION"), self.reported().subgroup_max_size);
        format!("kiln {version}; {name}; {api}; {driver}; subgroups of {subgroup}")
    }

    pub fn info(&self) -> AdapterInfo {
        let (info, has) = (self.reported(), self.offered);
        let features = FEATURES
            .iter()
            .filter(|(feature, _)| has.contains(*feature));
        AdapterInfo {
            name: info.name,
            api: info.backend.to_str().into(),
            driver: format!("{} {}", info.driver, info.driver_info)
                .trim()
                .into(),
            kind: KINDS[self.rank()].1.into(),
            is_software: info.device_type == DeviceType::Cpu,
            features: features.map(|(_, name)| *name).collect(),
            tiers: self.tiers.iter().map(Tier::name).collect(),
            max_binding_bytes: self.target().binding_bytes as u64,
            free_bytes: self.free_bytes(),
        }
    }

    pub fn free_bytes(&self) -> Option<usize> {
        let native = native::ask(&self.raw);
        (native.free_bytes).map(|own| own + native.host_bytes * usize::from(self.uses_host_heap))
    }

    /// The bytes that buffers can take of the device's own heap, if the rest can go to the host's.
    pub(super) fn carve_out_bytes(&self) -> Option<usize> {
        native::ask(&self.raw)
            .free_bytes
            .filter(|_| self.uses_host_heap)
    }

    /// Whether it has memory of its own, instead of sharing the host's.
    pub fn is_discrete(&self) -> bool {
        self.class() == Class::Discrete
    }

    pub fn shares_memory_with(&self, other: &Self) -> bool {
        // One card is several adapters if it has several drivers or APIs.
        let [bus, other_bus] = [self, other].map(|gpu| gpu.reported().device_pci_bus_id);
        self.raw == other.raw
            || (!bus.is_empty() && bus == other_bus)
            || !(self.is_discrete() || other.is_discrete())
    }

    fn class(&self) -> Class {
        let info = self.reported();
        match info.device_type {
            DeviceType::DiscreteGpu => Class::Discrete,
            _ if info.name.starts_with("Apple") => Class::Apple,
            _ => Class::Integrated,
        }
    }

    pub(super) fn possible_tiers(&self) -> Tiers {
        self.fullest_target().tiers()
    }

    fn fullest_target(&self) -> GpuTarget {
        let (info, features) = (self.reported(), self.offered);
        // Metal reports the range of every GPU that a Mac has ever had.
        let (narrowest, widest) = match self.class() {
            Class::Apple => (32, 32),
            _ => (info.subgroup_min_size, info.subgroup_max_size),
        };
        let shapes = self.raw.cooperative_matrix_properties();
        let sizes = shapes.iter().filter_map(|shape| {
            let fits = shape.m_size == shape.n_size
                && shape.m_size == shape.k_size
                && shape.ab_type == CooperativeScalarType::F16
                && shape.cr_type == CooperativeScalarType::F32
                && !shape.saturating_accumulation;
            fits.then_some(shape.m_size as usize)
        });
        // This driver offers matrices at any vector width, and crashes on them unless that is 8.
        let is_broken = info.driver == "llvmpipe" && widest != 8;
        let can_cooperate =
            !is_broken && features.contains(MATRICES | Features::SUBGROUP | Features::SHADER_F16);
        GpuTarget {
            subgroups: (features.contains(Features::SUBGROUP)).then_some(narrowest as usize),
            has_f16: features.contains(Features::SHADER_F16),
            has_int8: true,
            matrices: sizes.max().filter(|_| can_cooperate).map(|size| Matrices {
                size,
                subgroup: widest as usize,
                loads_vectors: info.backend == Backend::Vulkan,
            }),
            ..GpuTarget::new(self.class(), &self.limits)
        }
    }

    pub(super) fn target(&self) -> GpuTarget {
        let target = self.fullest_target();
        #[cfg(test)]
        let target = self.emulation.map_or(target, |it| it.target(target));
        target.keeping(self.tiers)
    }

    /// The wgpu features that a device is opened with.
    pub(super) fn features(&self) -> Features {
        let of_tiers = self.tiers.iter().map(|tier| match tier {
            Tier::Subgroups => Features::SUBGROUP,
            Tier::F16 => Features::SHADER_F16,
            Tier::Int8 => Features::empty(),
            Tier::Matrices => MATRICES,
        });
        let tools = Features::TIMESTAMP_QUERY | Features::PIPELINE_CACHE;
        let spirv = self.dialect.map(|_| Features::PASSTHROUGH_SHADERS);
        let mappable = self
            .uses_host_heap
            .then_some(Features::MAPPABLE_PRIMARY_BUFFERS);
        of_tiers
            .chain(spirv)
            .chain(mappable)
            .fold(tools, Features::union)
            & self.offered
    }
}
