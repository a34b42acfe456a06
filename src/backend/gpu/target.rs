//! What lowering knows about a device: its limits, and its optional tiers.

#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// The largest buffer that a kernel can bind.
    pub binding_bytes: usize,
    pub storage_buffers: usize,
    pub workgroup_bytes: usize,
    /// The smallest subgroup that the device may run, if subgroups are to be used.
    pub subgroups: Option<usize>,
}

impl Target {
    /// Kernels compute addresses in 32 bits, and some drivers take them as signed.
    const MOST_BINDING_BYTES: u64 = (1 << 31) - 256;

    /// What recent AMD, NVIDIA and Intel cards have in common, but for Intel's narrower subgroups.
    pub const DISCRETE: Self = Self {
        binding_bytes: Self::MOST_BINDING_BYTES as usize,
        storage_buffers: 16,
        workgroup_bytes: 32 << 10,
        subgroups: Some(32),
    };

    pub fn new(limits: &wgpu::Limits, subgroups: Option<usize>) -> Self {
        let binding_bytes = (limits.max_storage_buffer_binding_size)
            .min(limits.max_buffer_size)
            .min(Self::MOST_BINDING_BYTES);
        Self {
            // Buffers are whole vectors of 16 bytes.
            binding_bytes: binding_bytes as usize / 16 * 16,
            storage_buffers: limits.max_storage_buffers_per_shader_stage as usize,
            workgroup_bytes: limits.max_compute_workgroup_storage_size as usize,
            subgroups,
        }
    }
}
