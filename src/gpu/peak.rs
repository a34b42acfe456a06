//! Measures an adapter's peak memory bandwidth, and its peak rate of f32 multiply-adds.

use kiln_backend::Peak;
use kiln_base::Result;
use kiln_base::time::{Duration, Instant};
use wgpu::BufferUsages;

use super::adapter::Adapter;
use super::blueprint::ShaderModule;
use super::device::DeviceHandle;
use super::records::UNIFORM_BYTES;
use super::schedule::MAX_THREADS;
use super::wgsl::WgslSource;

/// The size of the buffer that is read: several times the largest cache of any card.
const MAX_BYTES: usize = 512 << 20;
/// The number of 16-byte vectors that a thread reads.
const VECTORS: usize = 8;
/// The number of times that a thread does 128 multiply-adds.
const ITERATIONS: usize = 64;
/// A measurement runs long enough for a card to raise its clocks, and for the cost of a submission
/// to be negligible.
const MIN_DURATION: Duration = Duration::from_millis(100);

pub fn measure(adapter: &Adapter) -> Result<Peak> {
    const GROUP_BYTES: usize = MAX_THREADS * VECTORS * 16;
    // This opens a separate device, so that running out of memory does not lose a loaded model.
    let device = DeviceHandle::open(adapter, "measuring its speed".into())?;
    let free = adapter.free_bytes().map_or(usize::MAX, |free| free / 2);
    let bytes = MAX_BYTES.min(adapter.target().binding_bytes).min(free);
    let groups = (bytes / GROUP_BYTES).max(1);
    let data = device.buffer(groups * GROUP_BYTES, BufferUsages::STORAGE)?;
    let header = device.buffer(UNIFORM_BYTES as usize, BufferUsages::UNIFORM)?;
    let pipelines = device.pipelines(&["FILLS", "READS", "MULTIPLIES"].map(module), None)?;

    let time = |kernel: usize, groups: usize, times: usize| {
        let bindings = device.bind_group(&pipelines[kernel], &header, [&data].into_iter());
        let mut encoder = device.encoder();
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(&pipelines[kernel].raw);
        pass.set_bind_group(0, &bindings, &[]);
        (0..times).for_each(|_| pass.dispatch_workgroups(groups as u32, 1, 1));
        drop(pass);
        let (commands, started) = (encoder.finish(), Instant::now());
        device.queue.submit([commands]);
        device.wait().map(|()| started.elapsed())
    };
    let groups_a_second = |kernel, groups: usize| {
        // The first run is not timed, since the driver may still have to compile the kernel.
        time(kernel, 1, 1)?;
        let mut times = 1;
        while time(kernel, groups, times)? < MIN_DURATION && times < 1 << 12 {
            times *= 2;
        }
        let best = time(kernel, groups, times)?.min(time(kernel, groups, times)?);
        Result::<f64>::Ok((groups * times) as f64 / best.as_secs_f64())
    };
    time(0, groups, 1)?;
    let busy = (8 * adapter.target().class.threads_in_flight() / MAX_THREADS).min(groups);
    Ok(Peak {
        device: adapter.name(),
        bytes: groups_a_second(1, groups)? * GROUP_BYTES as f64,
        multiply_adds: groups_a_second(2, busy)? * (MAX_THREADS * ITERATIONS * 128) as f64,
    })
}

fn module(job: &str) -> ShaderModule {
    let mut source = WgslSource::default();
    (source.flag("FILLS", job == "FILLS"))
        .flag("READS", job == "READS")
        .flag("SUBGROUPS", false)
        .int("THREADS", MAX_THREADS)
        .int("VECTORS", VECTORS)
        .int("ITERATIONS", ITERATIONS)
        .code("@group(0) @binding(1) var<storage, read_write> data: array<vec4u>;")
        .include(kiln_shaders::PEAK)
        .include(kiln_shaders::ENTRY);
    ShaderModule {
        name: "peak".into(),
        source,
        writes: vec![true],
    }
}
