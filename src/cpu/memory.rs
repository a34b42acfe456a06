//! Memory that several threads write at once, and memory that each has to itself.

#[cfg(target_family = "wasm")]
mod heap;

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
#[cfg(target_family = "wasm")]
use heap::MmapRaw;
use kiln_base::{Cause, Error, Result};
#[cfg(not(target_family = "wasm"))]
use memmap2::{MmapOptions, MmapRaw};

pub const CACHE_LINE: usize = 64;
pub const SMALL_PAGE: usize = 4096;
#[cfg(not(target_family = "wasm"))]
const HUGE_PAGE: usize = 2 << 20;

/// An out-of-memory error, in whose message `what` follows "for ... MiB of".
pub fn no_memory(bytes: usize, what: &'static str) -> Error {
    Cause::OutOfMemory { bytes, what }.into()
}

/// An anonymous mapping: zeroed memory that is not committed until it is touched.
pub struct Region {
    map: MmapRaw,
    used: Range<usize>,
}

impl Region {
    /// `what` names the memory's purpose in an out-of-memory error.
    #[cfg(not(target_family = "wasm"))]
    pub fn new(bytes: usize, what: &'static str) -> Result<Self> {
        let alignment = if bytes >= HUGE_PAGE { HUGE_PAGE } else { 1 };
        let map = MmapOptions::new()
            .len(bytes.saturating_add(alignment))
            .map_anon();
        let map = map.map_err(|_| no_memory(bytes, what))?;
        // Streaming through small pages costs a TLB miss and a restart of the prefetcher on each.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        let start = map.as_ptr().align_offset(alignment);
        let used = start..start + bytes;
        let map = map.into();
        Ok(Self { map, used })
    }

    #[cfg(target_family = "wasm")]
    pub fn new(bytes: usize, what: &'static str) -> Result<Self> {
        let map = MmapRaw::new(bytes).ok_or_else(|| no_memory(bytes, what))?;
        Ok(Self {
            map,
            used: 0..bytes,
        })
    }

    /// Lets its pages be placed one by one. Call it before any is touched.
    pub fn use_small_pages(&self) {
        #[cfg(target_os = "linux")]
        let _ = self.map.advise(memmap2::Advice::NoHugePage);
    }

    #[inline(always)]
    pub fn get<T: Pod>(&self) -> &[T] {
        let SharedSlice { start, len, .. } = self.shared();
        // SAFETY: the mapping is initialised, and whoever writes through `shared` has promised
        // that nothing reads meanwhile.
        unsafe { std::slice::from_raw_parts(start, len) }
    }

    pub fn get_mut<T: Pod>(&mut self) -> &mut [T] {
        let SharedSlice { start, len, .. } = self.shared();
        // SAFETY: the mapping is initialised, and borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(start, len) }
    }

    #[inline(always)]
    pub fn shared<T: Pod>(&self) -> SharedSlice<'_, T> {
        self.shared_part(0..self.used.len())
    }

    #[inline(always)]
    pub fn shared_part<T: Pod>(&self, bytes: Range<usize>) -> SharedSlice<'_, T> {
        // A mapping starts on a page, which suits any `T`.
        assert!(bytes.end <= self.used.len() && bytes.start.is_multiple_of(align_of::<T>()));
        let start = self.used.start + bytes.start;
        SharedSlice {
            start: self.map.as_mut_ptr().wrapping_add(start).cast(),
            len: bytes.len() / size_of::<T>(),
            borrow: PhantomData,
        }
    }
}

/// A slice that work items share, and of which each writes its own part.
pub struct SharedSlice<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: the callers of `part` divide the slice among the threads.
unsafe impl<T: Send> Sync for SharedSlice<'_, T> {}

impl<'a, T> SharedSlice<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self {
            start: slice.as_mut_ptr(),
            len: slice.len(),
            borrow: PhantomData,
        }
    }

    /// # Safety
    /// Nothing else may read or write this part while it is in use.
    #[inline(always)]
    pub unsafe fn part(&self, start: usize, len: usize) -> &'a mut [T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: it is in bounds, and exclusive by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }
}

/// Working memory that is aligned to a cache line. It grows to what the kernels need, and never
/// shrinks.
#[derive(Default)]
pub struct Scratch(Vec<CacheLine>);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

impl Scratch {
    /// Reserves `bytes` without touching them. Growing later cannot report a failure, so anything
    /// that may be large is reserved here.
    pub fn with_room(bytes: usize) -> Result<Self> {
        let mut lines = Vec::new();
        let reserved = lines.try_reserve_exact(bytes.div_ceil(size_of::<CacheLine>()));
        reserved.map_err(|_| no_memory(bytes, "activations"))?;
        Ok(Self(lines))
    }

    pub fn room(&self) -> usize {
        self.0.capacity() * size_of::<CacheLine>()
    }

    /// Returns slices of the given lengths, each aligned to a cache line. Their contents are stale.
    pub fn split<T: Pod, const N: usize>(&mut self, lens: [usize; N]) -> [&mut [T]; N] {
        let lines = |len: usize| (len * size_of::<T>()).div_ceil(size_of::<CacheLine>());
        let total = lens.into_iter().map(lines).sum();
        if self.0.len() < total {
            self.0.resize(total, CacheLine::zeroed());
        }
        let mut rest = &mut self.0[..];
        lens.map(|len| {
            let own = rest
                .split_off_mut(..lines(len))
                .expect("the total covers it");
            let bytes: &mut [u8] = bytemuck::cast_slice_mut(own);
            bytemuck::cast_slice_mut(&mut bytes[..len * size_of::<T>()])
        })
    }
}
