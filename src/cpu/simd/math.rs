//! Functions and reductions over vectors. A lane's result never depends on the other lanes.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

use super::{Floats, Ints, MAX_LANES, Simd};

/// Evaluates a polynomial by Horner's rule, with `coefficients` from the highest power down.
#[inline(always)]
pub fn polynomial<S: Simd, const N: usize>(s: S, x: S::F, coefficients: [f32; N]) -> S::F {
    let mut y = s.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        y = y.mul_add(x, s.splat(coefficient));
    }
    y
}

/// The result is exactly 1 at 0, and exactly 0 below -80, so that a masked score changes no sum.
#[inline(always)]
pub fn exp<S: Simd>(s: S, x: S::F) -> S::F {
    // ln 2 in two parts, the first exact when multiplied by a small integer.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const TAYLOR: [f32; 7] = [
        1.0 / 720.0,
        1.0 / 120.0,
        1.0 / 24.0,
        1.0 / 6.0,
        0.5,
        1.0,
        1.0,
    ];
    let x = s.splat(88.0).min(x);
    let power = (x * s.splat(LOG2_E)).round();
    let n = power.to_floats();
    let rest = n.mul_add(s.splat(-LN_2[1]), n.mul_add(s.splat(-LN_2[0]), x));
    let scale = (power + s.splat_int(127)).shift_left(23).bits_as_floats();
    x.if_below(
        s.splat(-80.0),
        s.splat(0.0),
        polynomial(s, rest, TAYLOR) * scale,
    )
}

/// Computes `numerator * sigmoid(x)`.
#[inline(always)]
pub fn times_sigmoid<S: Simd>(s: S, numerator: S::F, x: S::F) -> S::F {
    // Below -60 the result is negligible and would soon be subnormal, which is slow.
    numerator / (s.splat(1.0) + exp(s, s.splat(60.0).min(s.splat(0.0) - x)))
}

#[inline(always)]
pub fn tanh<S: Simd>(s: S, x: S::F) -> S::F {
    times_sigmoid(s, s.splat(2.0), x + x) - s.splat(1.0)
}

/// With `e = exp(-|x|)`, `ln(1 + e)` is `2 artanh(t)` for `t = e / (2 + e)`, which is at most 1/3.
#[inline(always)]
pub fn softplus<S: Simd>(s: S, x: S::F) -> S::F {
    const SERIES: [f32; 7] = [
        2.0 / 13.0,
        2.0 / 11.0,
        2.0 / 9.0,
        2.0 / 7.0,
        2.0 / 5.0,
        2.0 / 3.0,
        2.0,
    ];
    let zero = s.splat(0.0);
    let e = exp(s, x.min(zero - x));
    let t = e / (e + s.splat(2.0));
    // A smaller `t` would have a subnormal square, which is slow.
    let large = s.splat(1e-10).max(t);
    t.mul_add(polynomial(s, large * large, SERIES), zero.max(x))
}

#[inline(always)]
pub fn gelu<S: Simd>(s: S, x: S::F) -> S::F {
    // (1 + tanh(u)) / 2 is sigmoid(2 u); this is 2 sqrt(2 / pi).
    const SCALE: f32 = 1.595_769;
    times_sigmoid(s, x, x * polynomial(s, x * x, [SCALE * 0.044715, SCALE]))
}

/// Abramowitz and Stegun's formula 7.1.26 for erfc, good to 1.5e-7.
#[inline(always)]
pub fn gelu_erf<S: Simd>(s: S, x: S::F) -> S::F {
    const A: [f32; 6] = [
        1.061_405_4,
        -1.453_152,
        1.421_413_7,
        -0.284_496_74,
        0.254_829_6,
        0.0,
    ];
    let (zero, one) = (s.splat(0.0), s.splat(1.0));
    let z = x.max(zero - x) * s.splat(FRAC_1_SQRT_2);
    let t = one / z.mul_add(s.splat(0.327_591_1), one);
    let tail = s.splat(0.5) * polynomial(s, t, A) * exp(s, zero - z * z);
    x * x.if_below(zero, tail, one - tail)
}

/// Loads up to a vector of `from`, and fills the other lanes with `filler`.
#[inline(always)]
pub fn load_or<S: Simd>(s: S, from: &[f32], filler: f32) -> S::F {
    if from.len() >= S::LANES {
        return s.load(from);
    }
    let mut padded = [filler; MAX_LANES];
    padded[..from.len()].copy_from_slice(from);
    s.load(&padded)
}

/// Stores as many lanes as `to` has room for.
#[inline(always)]
pub fn store_part<S: Simd>(vector: S::F, to: &mut [f32]) {
    if to.len() >= S::LANES {
        return vector.store(to);
    }
    let mut padded = [0.0; MAX_LANES];
    vector.store(&mut padded);
    to.copy_from_slice(&padded[..to.len()]);
}

#[inline(always)]
pub fn lanes<S: Simd>(vector: S::F) -> [f32; MAX_LANES] {
    let mut lanes = [0.0; MAX_LANES];
    vector.store(&mut lanes);
    lanes
}

/// Joins the lanes of each of the first `S::LANES` vectors, into one lane of the result for each.
#[inline(always)]
pub fn reduce_each<S: Simd>(
    mut vectors: [S::F; MAX_LANES],
    join: impl Fn(S::F, S::F) -> S::F,
) -> S::F {
    // The compiler would not unroll a loop over the rounds, and would keep the vectors in memory.
    macro_rules! rounds {
        ($($half:literal)*) => {$(
            for at in 0..if $half < S::LANES { $half } else { 0 } {
                let [low, high] = vectors[at].interleave(vectors[at + $half]);
                vectors[at] = join(low, high);
            }
        )*};
    }
    rounds!(8 4 2 1);
    vectors[0]
}

#[inline(always)]
pub fn sum<S: Simd>(s: S, x: &[f32]) -> f32 {
    let mut total = s.splat(0.0);
    for x in x.chunks(S::LANES) {
        total = total + load_or(s, x, 0.0);
    }
    total.sum()
}

/// The sum of the squares of `x - mean`.
#[inline(always)]
pub fn squares<S: Simd>(s: S, x: &[f32], mean: f32) -> f32 {
    let mut totals = [s.splat(0.0); 4];
    let runs = x.chunks_exact(totals.len() * S::LANES);
    for x in runs.remainder().chunks(S::LANES) {
        let centred = load_or(s, x, mean) - s.splat(mean);
        totals[0] = centred.mul_add(centred, totals[0]);
    }
    for run in runs {
        for (total, x) in totals.iter_mut().zip(run.chunks_exact(S::LANES)) {
            let centred = s.load(x) - s.splat(mean);
            *total = centred.mul_add(centred, *total);
        }
    }
    ((totals[0] + totals[1]) + (totals[2] + totals[3])).sum()
}
