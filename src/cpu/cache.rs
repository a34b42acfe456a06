//! How one head's keys or values lie in a page.
//!
//! Keys are `[dim][PAGE]` and values are `[PAGE][padded dim]`, so both products of attention run
//! along vectors, with no sums across lanes. A quantised head starts with its f16 scales,
//! `[block][PAGE]`. Its codes are signed, and in q4_0 numbers `i` and `i + 16` of a block are the
//! low and the high half of one byte.

use half::f16;
use kiln_backend::CacheType;
use kiln_formats::quant::BLOCK;
use kiln_ir::PAGE;

use super::memory::Shared;
use super::simd::MAX_LANES;

/// Where one cache lies in each page of its group.
#[derive(Clone, Copy)]
pub struct CacheLayout {
    pub group: usize,
    pub offset: usize,
    pub heads: usize,
    pub dim: usize,
    pub ty: CacheType,
    /// Whether it is laid out for keys. A cache that serves as both is.
    pub is_keys: bool,
}

/// One head's part of a page.
#[derive(Clone, Copy)]
pub struct Head<'a> {
    pub ty: CacheType,
    pub scales: &'a [u8],
    pub codes: &'a [u8],
}

impl CacheLayout {
    fn scale_bytes(&self) -> usize {
        match self.ty {
            CacheType::F16 => 0,
            _ => 2 * PAGE * self.dim.div_ceil(BLOCK),
        }
    }

    pub fn head_bytes(&self) -> usize {
        let padding = if self.is_keys { 1 } else { MAX_LANES };
        PAGE * self.ty.bytes(self.dim.next_multiple_of(padding))
    }

    /// What is stored at once has to start and end on multiples of this many columns.
    pub fn granularity(&self) -> usize {
        match self.ty {
            CacheType::F16 => 1,
            _ if self.dim.is_multiple_of(BLOCK) => BLOCK,
            _ => self.dim,
        }
    }

    #[inline(always)]
    pub fn head<'a>(&self, page: &'a [u8], head: usize) -> Head<'a> {
        let bytes = &page[self.offset + head * self.head_bytes()..][..self.head_bytes()];
        let (scales, codes) = bytes.split_at(self.scale_bytes());
        let ty = self.ty;
        Head { ty, scales, codes }
    }

    /// Stores `halves` as the columns from `first_col` on, at `place` of a page.
    ///
    /// # Safety
    /// Nothing else may read or write these entries at the same time.
    #[inline(always)]
    pub unsafe fn store_halves(
        &self,
        (page, place): (Shared<u16>, usize),
        first_col: usize,
        mut halves: &[u16],
    ) {
        let (mut head, mut at) = (first_col / self.dim, first_col % self.dim);
        let len = self.head_bytes() / 2;
        while !halves.is_empty() {
            let run;
            (run, halves) = halves.split_at(halves.len().min(self.dim - at));
            // SAFETY: these are the entries that the caller has to itself.
            unsafe { self.put(&page, (head * len, len), place, at, run) };
            (head, at) = (head + 1, 0);
        }
    }

    /// The same for a quantised cache.
    ///
    /// # Safety
    /// As for [`Self::store_halves`].
    pub unsafe fn store_rounded(
        &self,
        (page, place): (Shared<u8>, usize),
        first_col: usize,
        mut numbers: &[f32],
    ) {
        let (len, scales) = (self.head_bytes(), self.scale_bytes());
        let block_bytes = self.ty.bytes(BLOCK) - 2;
        let mut col = first_col;
        while !numbers.is_empty() {
            let (start, at) = (col / self.dim * len, col % self.dim);
            let own;
            (own, numbers) = numbers.split_at(BLOCK.min(self.dim - at));
            let (block, (scale, codes)) = (at / BLOCK, round(self.ty, own));
            // SAFETY: these are the entries that the caller has to itself.
            unsafe {
                page.part(start + 2 * (block * PAGE + place), 2)
                    .copy_from_slice(&scale.to_le_bytes());
                let (head, codes) = ((start + scales, len - scales), &codes[..block_bytes]);
                self.put(&page, head, place, block * block_bytes, codes);
            }
            col += own.len();
        }
    }

    /// Writes one position's items, from item `at` on, into the `len` that begin at `start`.
    #[inline(always)]
    unsafe fn put<T: Copy>(
        &self,
        page: &Shared<T>,
        (start, len): (usize, usize),
        place: usize,
        at: usize,
        items: &[T],
    ) {
        // SAFETY: the caller has these entries to itself.
        unsafe {
            if self.is_keys {
                for (at, &item) in (at..).zip(items) {
                    page.part(start + at * PAGE + place, 1)[0] = item;
                }
            } else {
                page.part(start + place * (len / PAGE) + at, items.len())
                    .copy_from_slice(items);
            }
        }
    }
}

impl<'a> Head<'a> {
    /// The bytes that [`Self::as_values`] needs for `dim` numbers.
    pub fn transposed_bytes(ty: CacheType, dim: usize) -> usize {
        PAGE * match ty {
            CacheType::F16 => 2 * dim,
            _ => ty.bytes(dim) - 2 * dim.div_ceil(BLOCK),
        }
    }

    /// Lays a head of keys out as values, as far as `room` is wide.
    pub fn as_values(self, room: &'a mut [u8]) -> Self {
        match self.ty {
            CacheType::F16 => transpose::<u16>(
                bytemuck::cast_slice(self.codes),
                bytemuck::cast_slice_mut(room),
            ),
            _ => transpose(self.codes, room),
        }
        Self {
            codes: room,
            ..self
        }
    }
}

fn transpose<T: Copy>(keys: &[T], values: &mut [T]) {
    let stride = values.len() / PAGE;
    for (place, value) in values.chunks_exact_mut(stride).enumerate() {
        for (item, keys) in value.iter_mut().zip(keys.as_chunks::<PAGE>().0) {
            *item = keys[place % PAGE];
        }
    }
}

/// A block's scale and codes. q8_0 puts the largest magnitude at 127, and q4_0 that number at -8.
fn round(ty: CacheType, numbers: &[f32]) -> (f16, [u8; BLOCK]) {
    // A NaN has the largest bits, so it reaches the scale.
    let extreme = numbers.iter().rev().max_by_key(|x| x.abs().to_bits());
    let extreme = extreme.map_or(0.0, |x| x.clamp(f16::MIN.into(), f16::MAX.into()));
    let (scale, highest) = match ty {
        CacheType::Q4_0 => (extreme / -8.0, 7.0),
        _ => (extreme.abs() / 127.0, 127.0),
    };
    let inverse = if scale == 0.0 { 0.0 } else { 1.0 / scale };
    let mut codes = [0; BLOCK];
    for (code, x) in codes.iter_mut().zip(numbers) {
        let lifted = (x * inverse).clamp(-highest - 1.0, highest) + 128.5;
        *code = lifted as u8 ^ 0x80;
    }
    if ty == CacheType::Q4_0 {
        for i in 0..BLOCK / 2 {
            codes[i] = codes[i] & 15 | codes[i + BLOCK / 2] << 4;
        }
    }
    (f16::from_f32(scale), codes)
}
