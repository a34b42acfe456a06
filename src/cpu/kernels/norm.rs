//! RMS norm and layer norm of one row.

use kiln_ir::{NormKind, Normalize};

use crate::simd::{Simd, math};
use crate::values::Values;

#[inline(always)]
pub fn normalize<S: Simd>(s: S, values: &Values, by: &Normalize, x: &[f32], out: &mut [f32]) {
    let size = by.group.unwrap_or(x.len());
    for (group, (x, out)) in x
        .chunks_exact(size)
        .zip(out.chunks_exact_mut(size))
        .enumerate()
    {
        let mean = match by.kind {
            NormKind::Rms => 0.0,
            NormKind::Layer => math::sum(s, x) / size as f32,
        };
        let scale = 1.0 / (math::squares(s, x, mean) / size as f32 + by.eps).sqrt();
        let own = |vector| {
            let numbers: &[f32] = values.all(vector);
            &numbers[if numbers.len() == size {
                0
            } else {
                group * size
            }..]
        };
        if let Some(gain) = by.gain {
            for ((out, x), gain) in out.iter_mut().zip(x).zip(own(gain)) {
                *out = (x - mean) * scale * gain;
            }
        } else {
            for (out, x) in out.iter_mut().zip(x) {
                *out = (x - mean) * scale;
            }
        }
        if let Some(bias) = by.bias {
            for (out, bias) in out.iter_mut().zip(own(bias)) {
                *out += bias;
            }
        }
    }
}
