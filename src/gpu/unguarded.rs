//! Opens a Vulkan device without robust buffer access, which wgpu always asks for.
//!
//! Kiln's kernels stay within their buffers, and already run without wgpu's own checks. The
//! driver's are not free either: on NVIDIA's cards, NVK cuts each 16-byte load into four and checks
//! every one, which doubles the instructions of a GEMV.

use ash::vk;
use wgpu::hal::api::Vulkan;

/// Returns `None` if the adapter is not Vulkan's, or if the device does not open. wgpu's own way of
/// opening it then says why.
///
/// # Safety
/// Every shader on the device must stay within its buffers, since wgpu takes that for guaranteed.
pub unsafe fn open(
    adapter: &wgpu::Adapter,
    descriptor: &wgpu::DeviceDescriptor,
) -> Option<(wgpu::Device, wgpu::Queue)> {
    // SAFETY: none of the adapter's handles is destroyed.
    let hal = unsafe { adapter.as_hal::<Vulkan>() }?;
    let extensions = hal.required_device_extensions(descriptor.required_features);
    let names: Vec<_> = extensions.iter().map(|name| name.as_ptr()).collect();
    let mut features = hal.physical_device_features(&extensions, descriptor.required_features);
    let core = features.get_core().robust_buffer_access(false);
    // wgpu uses the first queue of the first family too.
    let queues = [vk::DeviceQueueCreateInfo::default().queue_priorities(&[1.0])];
    let info = vk::DeviceCreateInfo::default()
        .queue_create_infos(&queues)
        .enabled_extension_names(&names);
    let info = features.add_to_device_create(info).enabled_features(&core);

    let mut next = info.p_next.cast_mut().cast::<vk::BaseOutStructure>();
    // SAFETY: the chain runs through `features`, which lent it mutably, and each link's tag gives
    // its type. The device gets wgpu's own extensions and features but for those two, and comes
    // from this adapter.
    unsafe {
        while !next.is_null() {
            if (*next).s_type == vk::StructureType::PHYSICAL_DEVICE_ROBUSTNESS_2_FEATURES_EXT {
                (*next.cast::<vk::PhysicalDeviceRobustness2FeaturesEXT>()).robust_buffer_access2 =
                    vk::FALSE;
            }
            next = (*next).p_next;
        }
        let instance = hal.shared_instance().raw_instance();
        let raw = instance
            .create_device(hal.raw_physical_device(), &info, None)
            .ok()?;
        let wgpu::DeviceDescriptor {
            required_features,
            required_limits,
            memory_hints,
            ..
        } = descriptor;
        let opened = hal.device_from_raw(
            raw,
            None,
            &extensions,
            *required_features,
            required_limits,
            memory_hints,
            0,
            0,
        );
        adapter
            .create_device_from_hal(opened.ok()?, descriptor)
            .ok()
    }
}
