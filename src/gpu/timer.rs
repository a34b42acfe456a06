//! Times each dispatch with the device's timestamps.

use kiln_backend::Timing;
use kiln_base::time::{Duration, Instant};
use kiln_base::{Error, Result};
use wgpu::BufferUsages;

use super::blueprint::{Candidate, Launch};
use super::device::DeviceHandle;

pub struct GpuTimer {
    stamps: wgpu::QuerySet,
    resolved: wgpu::Buffer,
    readable: wgpu::Buffer,
    began: Instant,
    pub timings: Vec<(Timing, Option<Candidate>)>,
}

impl GpuTimer {
    /// The most dispatches that one submission can time.
    pub const MOST_RUNS: usize = wgpu::QUERY_SET_MAX_QUERIES as usize / 2;
    const RUN_BYTES: usize = 2 * size_of::<u64>();

    pub fn new(device: &DeviceHandle, began: Instant) -> Result<Self> {
        if !(device.raw.features()).contains(wgpu::Features::TIMESTAMP_QUERY) {
            let name = &device.name;
            return Err(Error::Device(format!(
                "{name} has no timestamps, so its kernels cannot be timed; update its driver"
            )));
        }
        let buffer = |usage| device.buffer(Self::MOST_RUNS * Self::RUN_BYTES, usage);
        Ok(Self {
            stamps: device.raw.create_query_set(&wgpu::QuerySetDescriptor {
                label: None,
                ty: wgpu::QueryType::Timestamp,
                count: 2 * Self::MOST_RUNS as u32,
            }),
            resolved: buffer(BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC)?,
            readable: buffer(BufferUsages::MAP_READ | BufferUsages::COPY_DST)?,
            began,
            timings: Vec::new(),
        })
    }

    /// Returns the timestamp writes for the pass that holds dispatch `run` of a command list.
    pub fn around(&self, run: usize) -> wgpu::ComputePassTimestampWrites<'_> {
        wgpu::ComputePassTimestampWrites {
            query_set: &self.stamps,
            beginning_of_pass_write_index: Some(2 * run as u32),
            end_of_pass_write_index: Some(2 * run as u32 + 1),
        }
    }

    pub fn record_reading(&self, runs: usize, encoder: &mut wgpu::CommandEncoder) {
        if runs > 0 {
            let len = (runs * Self::RUN_BYTES) as u64;
            encoder.resolve_query_set(&self.stamps, 0..2 * runs as u32, &self.resolved, 0);
            encoder.copy_buffer_to_buffer(&self.resolved, 0, &self.readable, 0, len);
        }
    }

    /// Waits for the dispatches that went to the device at `submitted`, and notes their times.
    pub fn read<'a>(
        &mut self,
        device: &DeviceHandle,
        runs: impl ExactSizeIterator<Item = (&'a str, Option<Candidate>, Launch)>,
        submitted: Instant,
    ) -> Result<()> {
        if runs.len() == 0 {
            return Ok(());
        }
        let mut stamps = Vec::<[u64; 2]>::new();
        device.read(&self.readable, runs.len() * Self::RUN_BYTES, &mut stamps)?;
        let period = f64::from(device.queue.get_timestamp_period());
        let between = |from: u64, to: u64| {
            Duration::from_nanos((to.saturating_sub(from) as f64 * period) as u64)
        };
        for ((name, candidate, launch), &[start, end]) in runs.zip(&stamps) {
            let timing = Timing {
                kernel: name.into(),
                device: 0,
                start: submitted - self.began + between(stamps[0][0], start),
                duration: between(start, end),
                bytes: launch.bytes,
                multiply_adds: launch.work,
                rehearsed: None,
            };
            self.timings.push((timing, candidate));
        }
        Ok(())
    }
}
