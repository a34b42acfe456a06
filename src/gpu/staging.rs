//! The two mapped buffers through which everything in a step reaches the device and comes back.

use kiln_base::Result;
use wgpu::{BufferUsages, MapMode};

use super::blueprint::BufferId;
use super::device::DeviceHandle;
use super::records::SERIAL;

pub struct StagingBuffers {
    /// Every buffer of the blueprint, by its [`BufferId`].
    pub buffers: Vec<wgpu::Buffer>,
    /// The upload buffer, which stays mapped between steps.
    upload: wgpu::Buffer,
    readback: wgpu::Buffer,
}

/// A copy to or from the first `bytes` of a buffer.
#[derive(Clone, Copy, PartialEq)]
pub struct Transfer {
    pub buffer: BufferId,
    pub bytes: usize,
}

impl StagingBuffers {
    pub const MOST_RECEIPTS: usize = 1 << 14;

    pub fn new(
        device: &DeviceHandle,
        buffers: Vec<wgpu::Buffer>,
        [sent, fetched]: [usize; 2],
    ) -> Result<Self> {
        let upload = device.buffer(sent, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC)?;
        let readback = device.buffer(
            fetched + 4 * Self::MOST_RECEIPTS,
            BufferUsages::MAP_READ | BufferUsages::COPY_DST,
        )?;
        device.map(&upload, MapMode::Write, upload.size());
        Ok(Self {
            buffers,
            upload,
            readback,
        })
    }

    /// Writes `parts` one after another into the upload buffer, and unmaps it.
    pub fn fill_upload<'a>(
        &self,
        device: &DeviceHandle,
        parts: impl Iterator<Item = &'a [u32]>,
    ) -> Result<()> {
        let view = self.upload.get_mapped_range_mut(..);
        let (mut view, mut at) = (view.map_err(|error| device.lose(&error.to_string()))?, 0);
        for bytes in parts.map(bytemuck::cast_slice::<u32, u8>) {
            view.slice(at..at + bytes.len()).copy_from_slice(bytes);
            at += bytes.len();
        }
        drop(view);
        self.upload.unmap();
        Ok(())
    }

    pub fn record_uploads(&self, transfers: &[Transfer], encoder: &mut wgpu::CommandEncoder) {
        for (buffer, at, len) in self.places(transfers) {
            encoder.copy_buffer_to_buffer(&self.upload, at, buffer, 0, len);
        }
    }

    pub fn record_readbacks(&self, transfers: &[Transfer], encoder: &mut wgpu::CommandEncoder) {
        for (buffer, at, len) in self.places(transfers) {
            encoder.copy_buffer_to_buffer(buffer, 0, &self.readback, at, len);
        }
    }

    pub fn record_receipt(&self, place: usize, encoder: &mut wgpu::CommandEncoder) {
        let inputs = &self.buffers[BufferId::INPUTS.0];
        encoder.copy_buffer_to_buffer(inputs, 4 * SERIAL as u64, &self.readback, place as u64, 4);
    }

    fn places(&self, transfers: &[Transfer]) -> impl Iterator<Item = (&wgpu::Buffer, u64, u64)> {
        transfers.iter().scan(0, |end, transfer| {
            let (at, len) = (*end, transfer.bytes as u64);
            *end += len;
            Some((&self.buffers[transfer.buffer.0], at, len))
        })
    }

    /// Waits for what was submitted, and replaces `words` with the first `bytes` that came back.
    pub fn read_back(
        &self,
        device: &DeviceHandle,
        bytes: usize,
        words: &mut Vec<u32>,
    ) -> Result<()> {
        device.map(&self.upload, MapMode::Write, self.upload.size());
        words.clear();
        device.read(&self.readback, bytes, words)
    }
}
