//! Copies pages and slots, on the device and to and from the host.

use kiln_backend::Place;
use kiln_base::{Error, Result};
use wgpu::BufferUsages;

use super::blueprint::StateBuffer;
use super::device::DeviceHandle;

pub struct StateStore {
    all: Vec<(wgpu::Buffer, StateBuffer)>,
    /// The intermediate buffer for copies, since wgpu copies only between different buffers. It and
    /// `readable` each hold the largest page or slot.
    transfer: wgpu::Buffer,
    readable: wgpu::Buffer,
}

/// The part of a place that is in one buffer.
struct StateRange<'a> {
    buffer: &'a wgpu::Buffer,
    start: u64,
    len: u64,
    /// Its offset in the saved bytes of the whole page or slot.
    offset: u64,
}

impl StateStore {
    pub fn new(device: &DeviceHandle, all: Vec<(wgpu::Buffer, StateBuffer)>) -> Result<Self> {
        let size = |group: Option<usize>| {
            let states = all.iter().map(|(_, state)| state);
            let first = states.filter(|state| state.group == group && state.places.start == 0);
            first.map(|state| state.bytes).sum()
        };
        let largest = all.iter().map(|(_, state)| size(state.group));
        let largest = largest.fold(4, usize::max);
        Ok(Self {
            transfer: device.buffer(largest, BufferUsages::COPY_SRC | BufferUsages::COPY_DST)?,
            readable: device.buffer(largest, BufferUsages::MAP_READ | BufferUsages::COPY_DST)?,
            all,
        })
    }

    fn pieces(&self, place: Place) -> impl Iterator<Item = StateRange<'_>> {
        let (group, index) = match place {
            Place::Page { group, page } | Place::DraftPage { group, page } => {
                (Some(group), page as usize)
            }
            Place::Slot(slot) => (None, slot),
        };
        let is_draft = matches!(place, Place::DraftPage { .. });
        let holders = self.all.iter().filter(move |(_, state)| {
            (state.group, state.is_draft) == (group, is_draft) && state.places.contains(&index)
        });
        holders.scan(0, move |end, (buffer, state)| {
            let (offset, len) = (*end, state.bytes as u64);
            *end += len;
            Some(StateRange {
                buffer,
                start: (index - state.places.start) as u64 * len,
                len,
                offset,
            })
        })
    }

    fn len(&self, place: Place) -> usize {
        self.pieces(place).map(|piece| piece.len as usize).sum()
    }

    fn gather(&self, place: Place, to: &wgpu::Buffer, encoder: &mut wgpu::CommandEncoder) {
        for piece in self.pieces(place) {
            encoder.copy_buffer_to_buffer(piece.buffer, piece.start, to, piece.offset, piece.len);
        }
    }

    fn scatter(
        &self,
        place: Place,
        device: &DeviceHandle,
        mut encoder: wgpu::CommandEncoder,
    ) -> Result<()> {
        for StateRange {
            buffer,
            start,
            len,
            offset,
        } in self.pieces(place)
        {
            encoder.copy_buffer_to_buffer(&self.transfer, offset, buffer, start, len);
        }
        device.queue.submit([encoder.finish()]);
        device.check()
    }

    pub fn save(&self, device: &DeviceHandle, place: Place, out: &mut Vec<u8>) -> Result<()> {
        if self.len(place) == 0 {
            return Ok(());
        }
        let mut encoder = device.encoder();
        self.gather(place, &self.readable, &mut encoder);
        device.queue.submit([encoder.finish()]);
        device.read(&self.readable, self.len(place), out)
    }

    pub fn restore(&self, device: &DeviceHandle, place: Place, bytes: &mut &[u8]) -> Result<()> {
        let own = bytes.split_off(..self.len(place)).ok_or_else(|| {
            Error::Input("the saved state is too short for this model; compute it again".into())
        })?;
        device.queue.write_buffer(&self.transfer, 0, own);
        self.scatter(place, device, device.encoder())?;
        // A long context has many pages, and waiting keeps their staging buffers from piling up.
        device.wait()
    }

    pub fn copy(&self, device: &DeviceHandle, from: Place, to: Place) -> Result<()> {
        let mut encoder = device.encoder();
        self.gather(from, &self.transfer, &mut encoder);
        self.scatter(to, device, encoder)
    }
}
