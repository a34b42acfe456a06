//! What differs in a browser, where the other half is the package's `webgpu.js`.
//!
//! WebGPU answers only through promises, and a worker that blocked would never hear from it. So to
//! wait, this suspends the whole WebAssembly stack (JSPI) and lets the worker's event loop run. The
//! code above it is then the same as on a thread. Only one stack is ever suspended.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker};

use wasm_bindgen::prelude::wasm_bindgen;
use wgpu::{AdapterInfo, DeviceType, Features};

// wasm-bindgen would wrap this in a JavaScript function, across which a stack cannot be suspended.
#[link(wasm_import_module = "./webgpu.js")]
unsafe extern "C" {
    /// Returns after the next [`wake`].
    pub safe fn sleep();
}

#[wasm_bindgen(raw_module = "./webgpu.js")]
extern "C" {
    pub fn wake();

    /// The adapter's maker and architecture, or nothing if it cannot be used. wgpu has neither.
    #[wasm_bindgen(js_name = adapterName)]
    fn adapter_name() -> Option<String>;

    #[wasm_bindgen(js_name = hasSubgroups)]
    fn has_subgroups() -> bool;
}

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
        wake();
    }
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let woken = Arc::new(Woken(false.into()));
    let (waker, mut future) = (Waker::from(woken.clone()), pin!(future));
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        while !woken.0.swap(false, Relaxed) {
            sleep();
        }
    }
}

/// Asks for the browser's one adapter. An adapter opens only one device, so each needs a new one.
pub fn adapter() -> Option<wgpu::Adapter> {
    adapter_name()?;
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle());
    let options = wgpu::RequestAdapterOptions {
        power_preference: wgpu::PowerPreference::HighPerformance,
        ..Default::default()
    };
    block_on(instance.request_adapter(&options)).ok()
}

/// Adds what wgpu leaves out. A browser does not say whether a GPU is a card, but NVIDIA's all are.
pub fn completed(mut info: AdapterInfo) -> AdapterInfo {
    info.name = adapter_name().unwrap_or_default();
    if info.name.starts_with("Nvidia") {
        info.device_type = DeviceType::DiscreteGpu;
    }
    info
}

/// The features that wgpu cannot ask a browser for, and that `webgpu.js` adds to every device.
pub fn further_features() -> Features {
    match has_subgroups() {
        true => Features::SUBGROUP,
        false => Features::empty(),
    }
}

/// As with DirectX, f16 stands for the generations of these makers' GPUs that have the instruction.
pub fn has_fast_int8(adapter: &wgpu::Adapter) -> bool {
    let name = adapter_name().unwrap_or_default();
    ["Nvidia", "Amd", "Intel"]
        .iter()
        .any(|maker| name.starts_with(maker))
        && adapter.features().contains(Features::SHADER_F16)
}
