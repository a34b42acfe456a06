//! Resizes by Pillow's method, bit for bit: a pass along each axis, with weights of 22 fractional
//! bits, and rounding to bytes after each pass.
//!
//! Both passes run one kernel, a weighted sum of runs of bytes. The vertical pass finds such runs
//! in the rows. The horizontal one makes them by transposing a band of rows.

use crate::{Filter, Picture};

/// Leaves room in an `i32` for a byte, the sign, and the overshoot of the filters.
const FRACTION_BITS: u32 = 22;

/// The pixels in a run. Their 48 sums fit the vector registers of SSE2, AVX2 and NEON.
const RUN_PIXELS: usize = 16;
const RUN: usize = RUN_PIXELS * 3;

/// The first input that an output reads, and the fixed-point weights from there on.
type Window = (usize, Vec<i32>);

#[derive(Clone, Copy)]
enum Axis {
    Horizontal,
    Vertical,
}

impl Picture {
    pub fn resize(&self, width: usize, height: usize, filter: Filter) -> Self {
        if self.rgb.is_empty() || width == 0 || height == 0 {
            let rgb = vec![0; width * height * 3];
            return Self { width, height, rgb };
        }
        let across = |picture: &Self| pass(picture, Axis::Horizontal, width, filter);
        let down = |picture: &Self| pass(picture, Axis::Vertical, height, filter);
        match (width != self.width, height != self.height) {
            (false, false) => self.clone(),
            (true, false) => across(self),
            (false, true) => down(self),
            // Pillow shortens a very tall picture first, and the order shows in the rounding.
            _ if self.height > self.width * 100 && height < self.height => across(&down(self)),
            _ => down(&across(self)),
        }
    }
}

fn pass(picture: &Picture, axis: Axis, to: usize, filter: Filter) -> Picture {
    let from = match axis {
        Axis::Horizontal => picture.width,
        Axis::Vertical => picture.height,
    };
    let fixed = |weight: &f64| (weight * f64::from(1 << FRACTION_BITS)).round() as i32;
    let windows: Vec<Window> = (filter.weights(from, to).iter())
        .map(|(first, weights)| (*first, weights.iter().map(fixed).collect()))
        .collect();
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2.
        return unsafe { apply_avx2(picture, axis, &windows) };
    }
    apply(picture, axis, &windows)
}

/// The baseline of x86-64 has no instruction that multiplies vectors of `i32`.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn apply_avx2(picture: &Picture, axis: Axis, windows: &[Window]) -> Picture {
    apply(picture, axis, windows)
}

// This and what it calls are inlined so that they are compiled with the caller's instructions.
#[inline(always)]
fn apply(picture: &Picture, axis: Axis, windows: &[Window]) -> Picture {
    match axis {
        Axis::Horizontal => horizontal(picture, windows),
        Axis::Vertical => vertical(picture, windows),
    }
}

#[inline(always)]
fn horizontal(picture: &Picture, windows: &[Window]) -> Picture {
    let (width, height) = (windows.len(), picture.height);
    let mut rgb = vec![0; width * height * 3];
    let mut columns = vec![[[0; 3]; RUN_PIXELS]; picture.width];
    let mut sums = vec![[0; RUN]; width];
    let bands = picture.rgb.chunks(picture.width * RUN);
    for (band, resized) in bands.zip(rgb.chunks_mut(width * RUN)) {
        for (y, row) in band.chunks_exact(picture.width * 3).enumerate() {
            for (column, pixel) in columns.iter_mut().zip(row.as_chunks().0) {
                column[y] = *pixel;
            }
        }
        let runs = columns.as_flattened().as_flattened();
        for (sum, (first, weights)) in sums.iter_mut().zip(windows) {
            *sum = weighted_sum(&runs[first * RUN..], RUN, weights);
        }
        for (y, row) in resized.chunks_exact_mut(width * 3).enumerate() {
            for (pixel, sum) in row.as_chunks_mut::<3>().0.iter_mut().zip(&sums) {
                *pixel = sum.as_chunks().0[y];
            }
        }
    }
    Picture { width, height, rgb }
}

#[inline(always)]
fn vertical(picture: &Picture, windows: &[Window]) -> Picture {
    let (width, height) = (picture.width, windows.len());
    let stride = width * 3;
    let mut rgb = vec![0; stride * height];
    for (row, (first, weights)) in rgb.chunks_exact_mut(stride).zip(windows) {
        let rows = &picture.rgb[first * stride..];
        let (runs, tail) = row.as_chunks_mut::<RUN>();
        for (index, run) in runs.iter_mut().enumerate() {
            *run = weighted_sum(&rows[index * RUN..], stride, weights);
        }
        for (index, pixel) in tail.as_chunks_mut::<3>().0.iter_mut().enumerate() {
            *pixel = weighted_sum(&rows[runs.len() * RUN + index * 3..], stride, weights);
        }
    }
    Picture { width, height, rgb }
}

/// Sums one run of `N` bytes for each weight. The runs are `stride` bytes apart.
#[inline(always)]
fn weighted_sum<const N: usize>(bytes: &[u8], stride: usize, weights: &[i32]) -> [u8; N] {
    let mut sums = [1i32 << (FRACTION_BITS - 1); N];
    for (index, &weight) in weights.iter().enumerate() {
        let run = &bytes[index * stride..][..N];
        for lane in 0..N {
            // Nothing overflows, but checking for it would keep the loop from being vectorised.
            sums[lane] = sums[lane].wrapping_add(weight.wrapping_mul(run[lane].into()));
        }
    }
    let mut rounded = [0; N];
    for lane in 0..N {
        rounded[lane] = (sums[lane] >> FRACTION_BITS).clamp(0, 255) as u8;
    }
    rounded
}
