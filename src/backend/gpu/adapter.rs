//! The GPUs that this machine has.

use serde::Serialize;
use wgpu::{Backends, DeviceType, Features};

use super::target::Target;

#[derive(Clone, Debug)]
pub struct Adapter {
    pub(super) raw: wgpu::Adapter,
    /// What a device is opened with: all that the adapter has, unless a test asks for less.
    pub(super) limits: wgpu::Limits,
    pub(super) features: Features,
    /// Whether kernels get wgpu's runtime checks.
    pub(super) is_checked: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct AdapterInfo {
    pub name: String,
    /// `vulkan`, `metal` or `dx12`.
    pub api: String,
    /// `discrete`, `integrated`, `virtual`, `other` or `software`.
    pub kind: String,
    pub is_software: bool,
    /// The optional features that it has, whether or not a kernel uses them.
    pub features: Vec<&'static str>,
    pub max_binding_bytes: u64,
}

/// Best first.
const KINDS: [(DeviceType, &str); 5] = [
    (DeviceType::DiscreteGpu, "discrete"),
    (DeviceType::IntegratedGpu, "integrated"),
    (DeviceType::VirtualGpu, "virtual"),
    (DeviceType::Other, "other"),
    (DeviceType::Cpu, "software"),
];

const FEATURES: [(Features, &str); 4] = [
    (Features::SUBGROUP, "subgroups"),
    (Features::SHADER_F16, "f16"),
    (
        Features::EXPERIMENTAL_COOPERATIVE_MATRIX,
        "cooperative-matrices",
    ),
    (Features::TIMESTAMP_QUERY, "timestamps"),
];

/// The adapters that can run core WebGPU's compute shaders, best first.
pub fn adapters() -> Vec<Adapter> {
    if wgpu::Instance::enabled_backend_features().is_empty() {
        return Vec::new();
    }
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    // A debug build would otherwise load the driver's validation layers.
    descriptor.flags = wgpu::InstanceFlags::empty();
    let instance = wgpu::Instance::new(descriptor.with_env());
    let found = pollster::block_on(instance.enumerate_adapters(Backends::all()));
    let mut adapters: Vec<_> = found.into_iter().map(Adapter::new).collect();
    adapters.retain(Adapter::has_core_limits);
    adapters.sort_by_key(Adapter::rank);
    adapters
}

impl Adapter {
    fn new(raw: wgpu::Adapter) -> Self {
        Self {
            limits: raw.limits(),
            features: raw.features() & Features::SUBGROUP,
            is_checked: false,
            raw,
        }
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

    /// Its place in [`KINDS`].
    fn rank(&self) -> usize {
        let kind = self.raw.get_info().device_type;
        let place = KINDS.iter().position(|(other, _)| *other == kind);
        place.expect("every kind is listed")
    }

    pub fn info(&self) -> AdapterInfo {
        let (info, has) = (self.raw.get_info(), self.raw.features());
        let features = FEATURES
            .iter()
            .filter(|(feature, _)| has.contains(*feature));
        AdapterInfo {
            name: info.name,
            api: info.backend.to_str().into(),
            kind: KINDS[self.rank()].1.into(),
            is_software: info.device_type == DeviceType::Cpu,
            features: features.map(|(_, name)| *name).collect(),
            max_binding_bytes: self.target().binding_bytes as u64,
        }
    }

    pub(super) fn target(&self) -> Target {
        let smallest = self.raw.get_info().subgroup_min_size as usize;
        let has_subgroups = self.features.contains(Features::SUBGROUP);
        Target::new(&self.limits, has_subgroups.then_some(smallest))
    }
}
