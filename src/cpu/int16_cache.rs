//! An f16 KV cache as it is kept in memory on x86, which multiplies int16 twice as fast as f32.
//!
//! Each head at each position is rounded to f16, and then to 16-bit integers under one scale. The
//! scale is a power of two, so the numbers are still f16: a saved state has the plain f16 layout,
//! and restores to the bit. The second rounding is smaller than the first.
//!
//! A head's codes take the place of its f16 in the page. A *word* holds the two codes that one lane
//! multiplies at once. Keys are `[dim / 2][PAGE]` words of neighbouring elements. Values are
//! `[PAGE / 2][padded dim]` words of positions half a page apart. The scales are bf16, and follow
//! all the codes.

use std::collections::{HashMap, HashSet};

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use kiln_backend::{CacheType, CacheTypes};
use kiln_ir::{Graph, Op, PAGE, Type, Value};

use crate::cache::CacheLayout;
use crate::int16::{LENGTH, ROUNDER};
use crate::memory::SharedSlice;

/// The widest head. Rounding a query of this size keeps its products within an `i32`.
pub const MAX_DIM: usize = 1024;
/// A value's codes are below 2 to this power, which leaves 15 bits for a page of probabilities.
pub const VALUE_BITS: i32 = 13;
/// The bytes of one head's scales in a page.
pub const SCALE_BYTES: usize = 2 * PAGE;

/// The caches that can be int16: pairs of f16 keys and values that only dense attention reads.
pub fn candidates(graph: &Graph, types: CacheTypes) -> HashSet<Value> {
    let (mut pairs, mut uses) = (HashSet::new(), HashMap::<Value, usize>::new());
    for node in graph.nodes() {
        let caches = (node.operands.iter())
            .filter(|&&operand| matches!(graph[operand], Type::Cache { .. }))
            .map(|&operand| graph.state_origin(operand));
        let is_written = |cache| (node.results.iter()).any(|&it| graph.state_origin(it) == cache);
        let is_use = match &node.op {
            Op::Attention(op) => {
                pairs.insert([op.keys, op.values].map(|it| graph.state_origin(it)))
            }
            _ => !caches.clone().all(is_written),
        };
        caches.for_each(|cache| *uses.entry(cache).or_default() += usize::from(is_use));
    }
    let fits = |&cache: &Value| {
        uses[&cache] == 1
            && types.of(graph.cache_role(cache)) == CacheType::F16
            && matches!(graph[cache], Type::Cache { dim, .. } if dim % 2 == 0 && dim <= MAX_DIM)
    };
    let pairs = pairs.into_iter().filter(|pair| pair.iter().all(fits));
    pairs.flatten().collect()
}

/// One head of an int16 cache in one page.
pub struct Int16Head<'a> {
    is_keys: bool,
    dim: usize,
    codes: (&'a SharedSlice<'a, i16>, usize),
    /// The number of codes at each position, with the padding.
    width: usize,
    scales: usize,
}

impl<'a> Int16Head<'a> {
    #[inline(always)]
    pub fn new(cache: &CacheLayout, page: &'a SharedSlice<i16>, head: usize) -> Self {
        Self {
            is_keys: cache.is_keys,
            dim: cache.dim,
            codes: (page, (cache.offset + head * cache.head_bytes()) / 2),
            width: cache.head_bytes() / (2 * PAGE),
            scales: (cache.int16_scales.expect("int16") + head * SCALE_BYTES) / 2,
        }
    }

    /// # Safety
    /// Nothing else may use this position of this head at the same time.
    #[inline(always)]
    unsafe fn code(&self, place: usize, element: usize) -> &'a mut i16 {
        let at = match self.is_keys {
            true => 2 * (element / 2 * PAGE + place) + element % 2,
            false => 2 * (place % (PAGE / 2) * self.width + element) + place / (PAGE / 2),
        };
        // SAFETY: the caller has the position to itself.
        unsafe { &mut self.codes.0.part(self.codes.1 + at, 1)[0] }
    }

    /// Stores the head at one position, from numbers that are f16.
    ///
    /// # Safety
    /// As for [`Self::code`].
    #[inline(always)]
    pub unsafe fn store(&self, place: usize, numbers: &[f32]) {
        let scale = scale_of(numbers, self.is_keys);
        let factor = scale.recip();
        // SAFETY: the caller has the position to itself.
        unsafe {
            self.codes.0.part(self.scales + place, 1)[0] = (scale.to_bits() >> 16) as i16;
            for (element, x) in numbers.iter().enumerate() {
                *self.code(place, element) = (x * factor + ROUNDER).to_bits() as i16;
            }
        }
    }

    /// Where the f16 layout has an element.
    fn plain_index(&self, place: usize, element: usize) -> usize {
        match self.is_keys {
            true => element * PAGE + place,
            false => place * self.width + element,
        }
    }

    /// Writes the head in the f16 layout.
    ///
    /// # Safety
    /// Nothing may write to this head at the same time.
    pub unsafe fn save(&self, out: &mut [u8]) {
        // SAFETY: nothing writes to the head.
        let part = |start, length| unsafe { &*self.codes.0.part(start, length) };
        let scales = part(self.scales, PAGE);
        let scales: [f32; PAGE] =
            std::array::from_fn(|place| bf16::from_bits(scales[place] as u16).to_f32());
        let words = part(self.codes.1, PAGE * self.width).as_chunks::<2>().0;
        let widen = |code: i16, scale: f32| {
            (f32::from(code) * scale).clamp(f16::MIN.to_f32_const(), f16::MAX.to_f32_const())
        };
        // Every page that a full cache evicts passes through here, so these loops have to vectorise.
        // Each turns a row of words into two rows of numbers.
        let mut numbers = vec![0.0; PAGE * self.width];
        if self.is_keys {
            let rows = numbers[..self.dim * PAGE].as_chunks_mut::<PAGE>().0;
            let pairs = rows.as_chunks_mut::<2>().0;
            for (words, [even, odd]) in words.as_chunks::<PAGE>().0.iter().zip(pairs) {
                for place in 0..PAGE {
                    [even[place], odd[place]] = words[place].map(|code| widen(code, scales[place]));
                }
            }
        } else {
            let (early, late) = numbers.split_at_mut(PAGE / 2 * self.width);
            let pairs = early
                .chunks_mut(self.width)
                .zip(late.chunks_mut(self.width));
            for (place, (words, (early, late))) in words.chunks(self.width).zip(pairs).enumerate() {
                for ((word, early), late) in words[..self.dim].iter().zip(early).zip(late) {
                    *early = widen(word[0], scales[place]);
                    *late = widen(word[1], scales[place + PAGE / 2]);
                }
            }
        }
        let mut halves = vec![f16::ZERO; numbers.len()];
        halves.convert_from_f32_slice(&numbers);
        out.copy_from_slice(bytemuck::cast_slice(halves.reinterpret_cast()));
    }

    /// Fills the head from the f16 layout.
    ///
    /// # Safety
    /// Nothing else may use this head at the same time.
    pub unsafe fn restore(&self, saved: &[u8]) {
        let mut halves = vec![f16::ZERO; PAGE * self.width];
        bytemuck::cast_slice_mut(halves.reinterpret_cast_mut()).copy_from_slice(saved);
        let (numbers, mut head) = (halves.to_f32_vec(), vec![0.0; self.dim]);
        for place in 0..PAGE {
            for (element, x) in head.iter_mut().enumerate() {
                *x = numbers[self.plain_index(place, element)];
            }
            // SAFETY: the caller has the head to itself.
            unsafe { self.store(place, &head) };
        }
    }
}

/// The smallest power of two under which the codes cannot overflow a product, or NaN if a number is
/// not finite. A key's limit is its length, by Cauchy-Schwarz. It is checked after rounding, so
/// that numbers which were rounded here once are never rounded again.
#[inline(always)]
fn scale_of(numbers: &[f32], is_key: bool) -> f32 {
    const EXPONENT: i32 = 0xff << 23;
    let smallest = f16::MIN_POSITIVE_SUBNORMAL.to_f32_const().to_bits() as i32;
    let largest =
        (numbers.iter()).fold(smallest, |most, x| most.max(x.to_bits() as i32 & EXPONENT));
    if largest == EXPONENT {
        return f32::NAN;
    }
    let bits = if is_key { 15 } else { VALUE_BITS };
    let mut scale = f32::from_bits((largest - ((bits - 1) << 23)) as u32);
    while is_key && squared_length(numbers, scale.recip()) > (LENGTH as u64).pow(2) {
        scale *= 2.0;
    }
    scale
}

#[inline(always)]
fn squared_length(numbers: &[f32], factor: f32) -> u64 {
    let mut sum = 0;
    for x in numbers {
        let code = i32::from((x * factor + ROUNDER).to_bits() as i16);
        sum += u64::from((code * code) as u32);
    }
    sum
}
