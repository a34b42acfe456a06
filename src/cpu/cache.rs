//! The layout of one head's keys or values in a page of the KV cache.
//!
//! Keys are `[dim][PAGE]` and values are `[PAGE][padded dim]`, so both products of attention run
//! along vectors, with no horizontal sums. A quantised head starts with its f16 scales,
//! `[block][PAGE]`. Its codes are signed, and in q4_0 elements `i` and `i + 16` of a block are the
//! low and the high nibble of one byte. Sparse attention reads single positions, so its keys are
//! laid out as values are. A cache with a stride is f16, and has fewer entries in place of `PAGE`.

use half::f16;
use kiln_backend::CacheType;
use kiln_formats::quant::BLOCK;
use kiln_ir::PAGE;

use super::int16::ROUNDER;
use super::int16_cache::SCALE_BYTES;
use super::memory::{CACHE_LINE, SharedSlice};
use super::simd::{Floats, Ints, MAX_LANES, Simd};

/// The place and the format of one KV cache in each page of its group.
#[derive(Clone, Copy)]
pub struct CacheLayout {
    pub group: usize,
    pub offset: usize,
    pub heads: usize,
    pub dim: usize,
    pub stride: usize,
    pub ty: CacheType,
    /// Whether it has the layout of keys. A cache that serves as both keys and values, as in MLA,
    /// does.
    pub is_keys: bool,
    /// Where its scales start in a page, if it is kept as [int16](crate::int16_cache).
    pub int16_scales: Option<usize>,
}

/// One head's part of a page.
#[derive(Clone, Copy)]
pub struct CacheHead<'a> {
    pub ty: CacheType,
    pub scales: &'a [u8],
    pub codes: &'a [u8],
}

/// One head at one position, in a cache that has the layout of values.
#[derive(Clone, Copy)]
pub struct CacheRow<'a> {
    ty: CacheType,
    /// It starts at the row's first scale, and the others are a page apart.
    scales: &'a [u8],
    codes: &'a [u8],
}

impl CacheLayout {
    /// The positions that a page has room for. Keys are padded to whole vectors.
    #[inline(always)]
    pub fn entries(&self) -> usize {
        (PAGE >> self.stride.trailing_zeros()).max(if self.is_keys { MAX_LANES } else { 1 })
    }

    fn scale_bytes(&self) -> usize {
        match self.ty {
            CacheType::F16 => 0,
            _ => 2 * PAGE * self.dim.div_ceil(BLOCK),
        }
    }

    pub fn head_bytes(&self) -> usize {
        let padding = if self.is_keys { 1 } else { MAX_LANES };
        self.entries() * self.ty.bytes(self.dim.next_multiple_of(padding))
    }

    /// Each store has to start and end on a multiple of this many columns.
    pub fn granularity(&self) -> usize {
        match self.ty {
            CacheType::F16 if self.int16_scales.is_some() => self.dim,
            CacheType::F16 => 1,
            _ if self.dim.is_multiple_of(BLOCK) => BLOCK,
            _ => self.dim,
        }
    }

    #[inline(always)]
    pub fn head<'a>(&self, page: &'a [u8], head: usize) -> CacheHead<'a> {
        let bytes = &page[self.offset + head * self.head_bytes()..][..self.head_bytes()];
        let (mut scales, codes) = bytes.split_at(self.scale_bytes());
        if let Some(start) = self.int16_scales {
            scales = &page[start + head * SCALE_BYTES..][..SCALE_BYTES];
        }
        let ty = self.ty;
        CacheHead { ty, scales, codes }
    }

    /// The row of the position that is `place` positions into a page.
    #[inline(always)]
    pub fn row<'a>(&self, page: &'a [u8], head: usize, place: usize) -> CacheRow<'a> {
        let CacheHead { ty, scales, codes } = self.head(page, head);
        let len = codes.len() >> self.entries().trailing_zeros();
        CacheRow {
            ty,
            scales: scales.get(2 * place..).unwrap_or_default(),
            codes: &codes[(place >> self.stride.trailing_zeros()) * len..][..len],
        }
    }

    /// Stores `halves`, which are f16, as the columns from `first_col` on, at position `place` of a
    /// page.
    ///
    /// # Safety
    /// Nothing else may read or write these entries at the same time.
    #[inline(always)]
    pub unsafe fn store_f16(
        &self,
        (page, place): (SharedSlice<u16>, usize),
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

    /// Like [`Self::store_f16`], but quantises the elements for a quantised cache.
    ///
    /// # Safety
    /// As for [`Self::store_f16`].
    pub unsafe fn store_quantized(
        &self,
        (page, place): (SharedSlice<u8>, usize),
        first_col: usize,
        mut elements: &[f32],
    ) {
        let (len, scales) = (self.head_bytes(), self.scale_bytes());
        let block_bytes = self.ty.bytes(BLOCK) - 2;
        let mut col = first_col;
        while !elements.is_empty() {
            let (start, at) = (col / self.dim * len, col % self.dim);
            let own;
            (own, elements) = elements.split_at(BLOCK.min(self.dim - at));
            let (block, (scale, codes)) = (at / BLOCK, quantize_block(self.ty, own));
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

    /// Writes one position's items, from item `at` on, into the head whose `len` items begin at
    /// `start`.
    #[inline(always)]
    unsafe fn put<T: Copy>(
        &self,
        page: &SharedSlice<T>,
        (start, len): (usize, usize),
        place: usize,
        at: usize,
        items: &[T],
    ) {
        let entries = self.entries();
        // SAFETY: the caller has these entries to itself.
        unsafe {
            if self.is_keys {
                for (at, &item) in (at..).zip(items) {
                    page.part(start + at * entries + place, 1)[0] = item;
                }
            } else {
                page.part(
                    start + place * (len >> entries.trailing_zeros()) + at,
                    items.len(),
                )
                .copy_from_slice(items);
            }
        }
    }
}

impl<'a> CacheHead<'a> {
    /// The bytes that [`Self::transposed`] needs for `dim` elements.
    pub fn transposed_bytes(ty: CacheType, dim: usize) -> usize {
        PAGE * match ty {
            CacheType::F16 => 2 * dim,
            _ => ty.bytes(dim) - 2 * dim.div_ceil(BLOCK),
        }
    }

    /// Transposes a quantised head of keys into the layout of values, for as many elements as
    /// `buffer` has room for.
    pub fn transposed(self, buffer: &'a mut [u8]) -> Self {
        for (place, value) in buffer.chunks_exact_mut(buffer.len() / PAGE).enumerate() {
            for (code, keys) in value.iter_mut().zip(self.codes.as_chunks::<PAGE>().0) {
                *code = keys[place % PAGE];
            }
        }
        Self {
            codes: buffer,
            ..self
        }
    }
}

impl CacheRow<'_> {
    pub const EMPTY: Self = Self {
        ty: CacheType::F16,
        scales: &[],
        codes: &[],
    };

    #[inline(always)]
    pub fn prefetch<S: Simd>(&self, s: S) {
        for offset in (0..self.codes.len()).step_by(CACHE_LINE) {
            s.prefetch(self.codes, offset);
        }
    }

    /// Decodes whole vectors, from element `first` on.
    #[inline(always)]
    pub fn decode<S: Simd>(&self, s: S, first: usize, out: &mut [f32]) {
        let vectors = out.chunks_exact_mut(S::LANES);
        let run = match self.ty {
            CacheType::F16 => {
                for (out, halves) in vectors.zip(self.codes[2 * first..].chunks_exact(2 * S::LANES))
                {
                    s.load_f16(halves).store(out);
                }
                return;
            }
            CacheType::Q8_0 => BLOCK,
            CacheType::Q4_0 => BLOCK / 2,
        };
        for (out, col) in vectors.zip((first..).step_by(S::LANES)) {
            let scale = &self.scales[2 * (col / BLOCK) * PAGE..];
            let scale = s.splat(f16::from_le_bytes([scale[0], scale[1]]).to_f32());
            let codes = &self.codes[col / BLOCK * run + col % run..];
            (CodeBits::of(self.ty, col).load(s, codes) * scale).store(out);
        }
    }
}

/// The bits of a byte that hold a code.
#[derive(Clone, Copy)]
pub struct CodeBits {
    /// The number of bits above the code.
    above: u32,
    /// The width of the code.
    bits: u32,
}

impl CodeBits {
    #[inline(always)]
    pub fn of(ty: CacheType, index: usize) -> Self {
        let (above, bits) = match ty {
            CacheType::Q4_0 if index % BLOCK < BLOCK / 2 => (4, 4),
            CacheType::Q4_0 => (0, 4),
            _ => (0, 8),
        };
        Self { above, bits }
    }

    #[inline(always)]
    pub fn load<S: Simd>(self, s: S, bytes: &[u8]) -> S::F {
        let codes = s.load_i8(bytes);
        if self.bits == 8 {
            return codes.to_floats();
        }
        let top = codes.shift_left(24 + self.above);
        top.shift_right_signed(28).to_floats()
    }
}

/// Returns a block's scale and codes. The element of largest magnitude becomes 127 or -127 in q8_0.
fn quantize_block(ty: CacheType, elements: &[f32]) -> (f16, [u8; BLOCK]) {
    // Magnitudes are compared as bits, so that a NaN is the largest and propagates to the scale.
    let extreme = elements.iter().rev().max_by_key(|x| x.abs().to_bits());
    let extreme = extreme.map_or(0.0, |x| x.clamp(f16::MIN.into(), f16::MAX.into()));
    let (scale, max_code) = match ty {
        CacheType::Q4_0 => (fit_q4_0(elements, extreme), 7.0),
        _ => (extreme.abs() / 127.0, 127.0),
    };
    let inverse = if scale == 0.0 { 0.0 } else { 1.0 / scale };
    let mut codes = [0; BLOCK];
    for (code, x) in codes.iter_mut().zip(elements) {
        let lifted = (x * inverse).clamp(-max_code - 1.0, max_code) + 128.5;
        *code = lifted as u8 ^ 0x80;
    }
    if ty == CacheType::Q4_0 {
        for i in 0..BLOCK / 2 {
            codes[i] = codes[i] & 15 | codes[i + BLOCK / 2] << 4;
        }
    }
    (f16::from_f32(scale), codes)
}

/// See [`CacheType::Q4_0_EXTREMES`].
fn fit_q4_0(elements: &[f32], extreme: f32) -> f32 {
    let inverses = CacheType::Q4_0_EXTREMES.map(|code| code / extreme);
    let (mut products, mut squares) = ([0.0; 4], [0.0; 4]);
    for x in elements {
        let x = x.clamp(f16::MIN.into(), f16::MAX.into());
        for ((inverse, product), square) in inverses.iter().zip(&mut products).zip(&mut squares) {
            let code = (x * inverse).clamp(-8.0, 7.0) + ROUNDER - ROUNDER;
            (*product, *square) = (*product + x * code, *square + code * code);
        }
    }
    // A block of zeros, or one with a NaN, has no fit and keeps the plain scale.
    let (mut scale, mut explained) = (extreme / -8.0, 0.0);
    for (product, square) in products.into_iter().zip(squares) {
        if product * product / square > explained {
            (scale, explained) = (product / square, product * product / square);
        }
    }
    scale
}
