//! A pool of numbered pages of one size, for KV cache pages or recurrent state slots. A page costs
//! nothing until it is reserved.

use std::ops::Range;

use bytemuck::Pod;
use kiln_base::{Error, Result};

use super::memory::{CACHE_LINE, Region, SharedSlice, no_memory};

/// Pages are allocated in slabs of at least this many bytes, to get huge pages from the system.
const SLAB_BYTES: usize = 8 << 20;

#[derive(Default)]
pub struct PageArena {
    /// The size of each page.
    bytes: usize,
    slabs: Vec<Option<Region>>,
}

impl PageArena {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds `bytes` to every page, and returns the offset at which they start. No page may have
    /// been reserved yet.
    pub fn widen(&mut self, bytes: usize) -> usize {
        assert!(self.slabs.is_empty());
        let start = self.bytes;
        self.bytes += bytes.next_multiple_of(CACHE_LINE);
        start
    }

    fn per_slab(&self) -> usize {
        SLAB_BYTES.div_ceil(self.bytes.max(1))
    }

    /// Returns the slab that holds a page, and the page's offset in it.
    #[inline(always)]
    fn locate(&self, index: usize) -> (usize, usize) {
        let per_slab = self.per_slab();
        (index / per_slab, index % per_slab * self.bytes)
    }

    pub fn reserve(&mut self, index: usize) -> Result<()> {
        let (slab, _) = self.locate(index);
        if self.slabs.len() <= slab {
            self.slabs.resize_with(slab + 1, || None);
        }
        if self.slabs[slab].is_none() {
            self.slabs[slab] = Some(Region::new(self.bytes * self.per_slab(), "cache")?);
        }
        Ok(())
    }

    /// Returns a reserved page, from byte `offset` on.
    #[inline(always)]
    pub fn shared<T: Pod>(&self, index: usize, offset: usize) -> SharedSlice<'_, T> {
        let (slab, start) = self.locate(index);
        let slab = self.slabs[slab].as_ref().expect("reserved");
        slab.shared_part(start + offset..start + self.bytes)
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> &[u8] {
        let (slab, start) = self.locate(index);
        &self.slabs[slab].as_ref().expect("reserved").get()[start..][..self.bytes]
    }

    /// Appends the bytes in `part` of a page.
    pub fn save(&mut self, index: usize, part: Range<usize>, out: &mut Vec<u8>) -> Result<()> {
        self.reserve(index)?;
        (out.try_reserve(part.len())).map_err(|_| no_memory(part.len(), "saved state"))?;
        out.extend_from_slice(&self.get(index)[part]);
        Ok(())
    }

    pub fn restore(&mut self, index: usize, part: Range<usize>, bytes: &mut &[u8]) -> Result<()> {
        let short = || Error::Input("the saved state is cut short; make it again".into());
        let own = bytes.split_off(..part.len()).ok_or_else(short)?;
        self.reserve(index)?;
        // SAFETY: `self` is borrowed exclusively.
        unsafe { self.shared(index, 0).part(part.start, part.len()) }.copy_from_slice(own);
        Ok(())
    }

    pub fn copy(&mut self, from: usize, to: usize, part: Range<usize>) -> Result<()> {
        self.reserve(from)?;
        self.reserve(to)?;
        if from != to {
            // SAFETY: `self` is borrowed exclusively, and the two pages differ.
            unsafe {
                let from = self.shared::<u8>(from, 0).part(part.start, part.len());
                (self.shared(to, 0).part(part.start, part.len())).copy_from_slice(from);
            }
        }
        Ok(())
    }
}
