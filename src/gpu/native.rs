//! Queries the native graphics API for what wgpu does not report about an adapter.

/// Hints about an adapter. Correctness depends on none of them.
#[derive(Default)]
pub struct Native {
    /// The bytes that the driver would let this process allocate now.
    pub free_bytes: Option<usize>,
    /// Whether a packed int8 dot product is one instruction. WGSL offers it everywhere, but may
    /// emulate it with twelve.
    pub has_fast_int8: bool,
}

pub fn ask(adapter: &wgpu::Adapter) -> Native {
    let answer = match adapter.get_info().backend {
        #[cfg(any(target_os = "linux", target_os = "android", windows))]
        wgpu::Backend::Vulkan => vulkan(adapter),
        #[cfg(windows)]
        wgpu::Backend::Dx12 => dx12(adapter),
        #[cfg(target_vendor = "apple")]
        wgpu::Backend::Metal => metal(adapter),
        _ => None,
    };
    answer.unwrap_or_default()
}

#[cfg(any(target_os = "linux", target_os = "android", windows))]
fn vulkan(adapter: &wgpu::Adapter) -> Option<Native> {
    use ash::{ext, khr, vk};

    // SAFETY: the adapter is only queried, and none of its handles is destroyed.
    let hal = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let (shared, known) = (hal.shared_instance(), hal.physical_device_capabilities());
    let (instance, gpu) = (shared.raw_instance(), hal.raw_physical_device());
    let version = (shared.instance_api_version()).min(known.properties().api_version);
    if version < vk::API_VERSION_1_1 {
        return None;
    }

    let mut dots = vk::PhysicalDeviceShaderIntegerDotProductProperties::default();
    if version >= vk::API_VERSION_1_3
        || known.supports_extension(khr::shader_integer_dot_product::NAME)
    {
        let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut dots);
        // SAFETY: Vulkan 1.1 has the function, and the device knows the structure.
        unsafe { instance.get_physical_device_properties2(gpu, &mut properties) };
    }

    let has_budget = known.supports_extension(ext::memory_budget::NAME);
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut memory = vk::PhysicalDeviceMemoryProperties2::default();
    if has_budget {
        memory = memory.push_next(&mut budget);
    }
    // SAFETY: as above.
    unsafe { instance.get_physical_device_memory_properties2(gpu, &mut memory) };
    let memory = memory.memory_properties;
    let heaps = memory.memory_heaps_as_slice().iter().enumerate();
    let local = heaps.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    // A second device-local heap is a window onto the first, so the heaps must not be added up.
    let free = local.map(|(index, heap)| match has_budget {
        true => budget.heap_budget[index].saturating_sub(budget.heap_usage[index]),
        false => heap.size,
    });
    Some(Native {
        free_bytes: free.max().map(|bytes| bytes as usize),
        has_fast_int8: dots.integer_dot_product4x8_bit_packed_signed_accelerated == vk::TRUE,
    })
}

#[cfg(windows)]
fn dx12(adapter: &wgpu::Adapter) -> Option<Native> {
    // SAFETY: the adapter is only queried, and none of its handles is destroyed.
    let hal = unsafe { adapter.as_hal::<wgpu::hal::api::Dx12>() }?;
    // The default memory segment group is the local one.
    let memory = hal
        .raw_adapter()
        .query_video_memory_info(Default::default());
    let memory = memory.ok()?;
    Some(Native {
        free_bytes: Some(memory.Budget.saturating_sub(memory.CurrentUsage) as usize),
        // DirectX does not report this. Support for f16 is a proxy, since it came in the same
        // generations of cards.
        has_fast_int8: adapter.features().contains(wgpu::Features::SHADER_F16),
    })
}

#[cfg(target_vendor = "apple")]
fn metal(adapter: &wgpu::Adapter) -> Option<Native> {
    use objc2_metal::MTLDevice;

    // SAFETY: the adapter is only queried, and none of its handles is destroyed.
    let hal = unsafe { adapter.as_hal::<wgpu::hal::api::Metal>() }?;
    let device = hal.raw_device();
    let most = device.recommendedMaxWorkingSetSize() as usize;
    Some(Native {
        free_bytes: Some(most.saturating_sub(device.currentAllocatedSize())),
        has_fast_int8: false,
    })
}
