//! Queries the native graphics API for what wgpu does not report about an adapter.

/// What a Vulkan device accepts, besides the capabilities that come with Kiln's tiers.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(target_family = "wasm", expect(dead_code))]
pub struct Dialect {
    pub version: (u8, u8),
    pub has_dot_product: bool,
}

#[derive(Default)]
pub struct Native {
    /// The bytes that the driver would let this process allocate now.
    pub free_bytes: Option<usize>,
    /// The further bytes that an integrated GPU can use from the host's heap.
    pub host_bytes: usize,
    /// Whether a packed int8 dot product is one instruction. WGSL offers it everywhere, but may
    /// emulate it with twelve.
    pub has_fast_int8: bool,
    /// For a Vulkan device, the SPIR-V that it takes.
    pub dialect: Option<Dialect>,
}

pub fn ask(adapter: &wgpu::Adapter) -> Native {
    let answer = match adapter.get_info().backend {
        #[cfg(any(target_os = "linux", target_os = "android", windows))]
        wgpu::Backend::Vulkan => vulkan(adapter),
        #[cfg(windows)]
        wgpu::Backend::Dx12 => dx12(adapter),
        #[cfg(target_vendor = "apple")]
        wgpu::Backend::Metal => metal(adapter),
        #[cfg(target_family = "wasm")]
        wgpu::Backend::BrowserWebGpu => Some(Native {
            has_fast_int8: crate::web::has_fast_int8(adapter),
            ..Native::default()
        }),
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
    // Both the version and the extension make the feature mandatory, and wgpu enables it.
    let has_dot_product = version >= vk::API_VERSION_1_3
        || known.supports_extension(khr::shader_integer_dot_product::NAME);
    if has_dot_product {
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
    let heaps = memory
        .memory_heaps_as_slice()
        .iter()
        .enumerate()
        .map(|(index, heap)| {
            let free = match has_budget {
                true => budget.heap_budget[index].saturating_sub(budget.heap_usage[index]),
                false => heap.size,
            };
            (
                heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL),
                free as usize,
            )
        });
    let is_integrated = known.properties().device_type == vk::PhysicalDeviceType::INTEGRATED_GPU;
    let minor = match version {
        ..vk::API_VERSION_1_2 => 3,
        vk::API_VERSION_1_2..vk::API_VERSION_1_3 => 5,
        _ => 6,
    };
    let [local, host] = usable_bytes(&heaps.collect::<Vec<_>>(), is_integrated);
    Some(Native {
        free_bytes: Some(local),
        host_bytes: host,
        dialect: Some(Dialect {
            version: (1, minor),
            has_dot_product,
        }),
        has_fast_int8: dots.integer_dot_product4x8_bit_packed_signed_accelerated == vk::TRUE,
    })
}

/// Returns what buffers can take of the device's own heaps and of the host's, given whether each heap
/// is device-local and its free bytes.
///
/// A second heap of a kind is a window onto the first, so they must not be added up. An integrated
/// GPU's own heap may be a small carve-out of the same memory as the host's.
#[cfg(any(target_os = "linux", target_os = "android", windows))]
fn usable_bytes(heaps: &[(bool, usize)], is_integrated: bool) -> [usize; 2] {
    let largest = |is_local| {
        let of_kind = heaps.iter().filter(|heap| heap.0 == is_local);
        of_kind.map(|heap| heap.1).max().unwrap_or(0)
    };
    [
        largest(true),
        if is_integrated { largest(false) } else { 0 },
    ]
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
        ..Native::default()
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
        ..Native::default()
    })
}

#[cfg(all(test, any(target_os = "linux", windows)))]
mod tests {
    #[test]
    fn only_an_integrated_gpu_counts_the_host_s_heap_and_none_counts_a_window() {
        let heaps = [(true, 2048), (false, 15_000), (true, 256)];
        assert_eq!(super::usable_bytes(&heaps, false), [2048, 0]);
        assert_eq!(super::usable_bytes(&heaps, true), [2048, 15_000]);
        assert_eq!(super::usable_bytes(&[(true, 12_000)], true), [12_000, 0]);
    }
}
