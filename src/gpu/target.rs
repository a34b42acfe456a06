//! What lowering knows about a device: its class, its limits, and its optional tiers.

use super::tiers::{Tier, Tiers};

/// A kind of GPU. Devices of one class get the same default schedules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Discrete,
    Integrated,
    Apple,
    /// A device with only the limits and features that core WebGPU guarantees.
    Webgpu,
}

#[derive(Clone, Copy, Debug)]
pub struct GpuTarget {
    pub class: Class,
    /// The largest buffer that a kernel can bind.
    pub binding_bytes: usize,
    pub storage_buffers: usize,
    pub workgroup_bytes: usize,
    /// The most threads in a workgroup.
    pub threads: usize,
    /// The smallest subgroup that the device may run, if subgroups are to be used.
    pub subgroups: Option<usize>,
    pub has_f16: bool,
    pub has_int8: bool,
    pub matrices: Option<Matrices>,
}

/// Square cooperative matrices of f16, accumulated in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matrices {
    /// The side of a fragment, which is 8 or 16.
    pub size: usize,
    /// The widest subgroup that the device may run.
    pub subgroup: usize,
    /// Whether fragments can load from arrays of vectors, as they can in SPIR-V and not in MSL.
    pub loads_vectors: bool,
}

impl Class {
    /// The number of threads that saturates the memory bandwidth of the largest devices of the
    /// class.
    pub(super) fn threads_in_flight(self) -> usize {
        match self {
            Self::Discrete => 1 << 17,
            Self::Apple => 1 << 16,
            Self::Integrated | Self::Webgpu => 1 << 14,
        }
    }

    /// The number of a GEMM's workgroups that gives work to every core of such a device.
    pub(super) fn min_workgroups(self) -> usize {
        self.threads_in_flight() >> 9
    }
}

impl GpuTarget {
    /// Kernels compute addresses in 32 bits, and some drivers treat them as signed.
    const MAX_BINDING_BYTES: u64 = (1 << 31) - 256;

    /// A target with these limits and no optional tier.
    pub fn new(class: Class, limits: &wgpu::Limits) -> Self {
        let binding_bytes = (limits.max_storage_buffer_binding_size)
            .min(limits.max_buffer_size)
            .min(Self::MAX_BINDING_BYTES);
        Self {
            class,
            // Buffers are whole vectors of 16 bytes.
            binding_bytes: binding_bytes as usize / 16 * 16,
            storage_buffers: limits.max_storage_buffers_per_shader_stage as usize,
            workgroup_bytes: limits.max_compute_workgroup_storage_size as usize,
            threads: (limits.max_compute_invocations_per_workgroup)
                .min(limits.max_compute_workgroup_size_x) as usize,
            subgroups: None,
            has_f16: false,
            has_int8: false,
            matrices: None,
        }
    }

    /// The limits and tiers that the devices of a class have in common. That excludes cooperative
    /// matrices, whose shapes differ.
    #[cfg(not(target_family = "wasm"))]
    pub fn of(class: Class) -> Self {
        let core = Self::new(class, &wgpu::Limits::default());
        let native = |subgroup, has_int8| Self {
            binding_bytes: Self::MAX_BINDING_BYTES as usize,
            storage_buffers: 16,
            workgroup_bytes: 32 << 10,
            threads: 1024,
            subgroups: Some(subgroup),
            has_f16: true,
            has_int8,
            ..core
        };
        match class {
            Class::Discrete => native(32, true),
            Class::Integrated => native(8, true),
            Class::Apple => native(32, false),
            Class::Webgpu => core,
        }
    }

    /// Adds the cooperative matrices that most devices of the class have, if they have any.
    #[cfg(not(target_family = "wasm"))]
    pub fn with_usual_matrices(self) -> Self {
        let (size, subgroup) = match self.class {
            // Kernels for AMD's subgroups of 64 are right on the narrower ones of other makers too.
            Class::Discrete | Class::Integrated => (16, 64),
            Class::Apple => (8, 32),
            Class::Webgpu => return self,
        };
        let matrices = Some(Matrices {
            size,
            subgroup,
            loads_vectors: self.class != Class::Apple,
        });
        Self { matrices, ..self }
    }

    /// The number of neighbouring threads that can always exchange values without workgroup memory.
    pub fn shuffle_width(&self) -> usize {
        self.subgroups.unwrap_or(1)
    }

    /// Whether a GEMV can take its activations as int8. Rounding them takes quad operations.
    pub fn can_round(&self) -> bool {
        self.has_int8 && self.subgroups.is_some()
    }

    /// Returns this target with every tier that is not in `tiers` switched off.
    pub fn keeping(self, tiers: Tiers) -> Self {
        Self {
            subgroups: self.subgroups.filter(|_| tiers.has(Tier::Subgroups)),
            has_f16: self.has_f16 && tiers.has(Tier::F16),
            has_int8: self.has_int8 && tiers.has(Tier::Int8),
            matrices: self.matrices.filter(|_| tiers.has(Tier::Matrices)),
            ..self
        }
    }

    pub fn tiers(&self) -> Tiers {
        let has = |tier: &Tier| match tier {
            Tier::Subgroups => self.subgroups.is_some(),
            Tier::F16 => self.has_f16,
            Tier::Int8 => self.has_int8,
            Tier::Matrices => self.matrices.is_some(),
        };
        Tier::ALL.into_iter().filter(has).collect()
    }
}
