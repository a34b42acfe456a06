//! One row of each operation on residual streams.

use kiln_ir::{Mix, Sinkhorn};

use crate::simd::{Floats, Simd, math};

#[inline(always)]
pub fn mix<S: Simd>(s: S, op: &Mix, x: &[f32], weights: Option<&[f32]>, out: &mut [f32]) {
    let width = x.len() / op.inputs;
    for (stream, out) in out.chunks_exact_mut(width).enumerate() {
        let weights = weights.unwrap_or(&[1.0; Mix::MAX_STREAMS * Mix::MAX_STREAMS]);
        let weights = &weights[stream * op.inputs..][..op.inputs];
        for (vector, out) in out.chunks_mut(S::LANES).enumerate() {
            let mut sum = s.splat(0.0);
            for (input, &weight) in weights.iter().enumerate() {
                let x = math::load_or(s, &x[input * width + vector * S::LANES..], 0.0);
                sum = x.mul_add(s.splat(weight), sum);
            }
            math::store_part::<S>(sum, out);
        }
    }
}

pub fn sinkhorn(op: &Sinkhorn, logits: &[f32], out: &mut [f32]) {
    let size = op.streams;
    for (row, logits) in logits.chunks_exact(size).enumerate() {
        let most = logits.iter().copied().fold(f32::MIN, f32::max);
        let total: f32 = logits.iter().map(|x| (x - most).exp()).sum();
        for (col, x) in logits.iter().enumerate() {
            out[col * size + row] = (x - most).exp() / total + op.eps;
        }
    }
    // The matrix is transposed already, so its columns are contiguous.
    let strides = [(size, 1), (1, size)].into_iter().cycle();
    for (between, within) in strides.take(2 * op.iterations - 1) {
        for line in 0..size {
            let places = (0..size).map(|at| line * between + at * within);
            let inverse = 1.0 / (places.clone().map(|at| out[at]).sum::<f32>() + op.eps);
            places.for_each(|at| out[at] *= inverse);
        }
    }
}
