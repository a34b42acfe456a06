// The functions of the IR's expressions that WGSL lacks, or gets right only for small arguments.

// Some drivers divide one exponential by another, which gives NaN for a large argument. Past 10 the
// result rounds to 1 anyway.
fn safe_tanh(x: f32) -> f32 {
    return tanh(clamp(x, -10.0, 10.0));
}

// WGSL does not guarantee that an overflow gives infinity, so the exponent is clamped.
fn sigmoid(x: f32) -> f32 {
    return 1.0 / (1.0 + exp(min(-x, 80.0)));
}

fn silu(x: f32) -> f32 {
    return x * sigmoid(x);
}

// Near 1, `log` has only an absolute accuracy, so small arguments take the series of log(1 + e).
fn softplus(x: f32) -> f32 {
    let e = exp(-abs(x));
    let series = e * (1.0 - e * (1.0 / 2.0 - e * (1.0 / 3.0 - e * (1.0 / 4.0 - e / 5.0))));
    return max(x, 0.0) + select(log(1.0 + e), series, e < 1.0 / 16.0);
}

// (1 + tanh(y)) / 2 is sigmoid(2 y).
fn gelu(x: f32) -> f32 {
    const SQRT_8_OVER_PI = 1.5957691216;
    return x * sigmoid(SQRT_8_OVER_PI * (x + 0.044715 * x * x * x));
}

// The error function is formula 7.1.26 of Abramowitz and Stegun, good to 1.5e-7.
fn gelu_erf(x: f32) -> f32 {
    let z = abs(x) * sqrt(0.5);
    let t = 1.0 / (1.0 + 0.3275911 * z);
    let high = 1.421413741 + t * (-1.453152027 + t * 1.061405429);
    let tail = 0.5 * t * (0.254829592 + t * (-0.284496736 + t * high)) * exp(-z * z);
    return x * select(tail, 1.0 - tail, x > 0.0);
}
