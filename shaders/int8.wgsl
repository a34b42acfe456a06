// Quantises activations to int8, four to a word, for packed dot products.

// Quantises four values of a block, scaled so that its largest magnitude `amax` becomes 127.
fn pack_int8(x: vec4f, amax: f32) -> u32 {
    // Adding 2^23 leaves the rounded value in the lowest bits, and adding 128 makes it positive.
    const LIFT = 8388608.0 + 128.0;
    let lifted = bitcast<vec4u>(fma(x, vec4f(127.0 / max(amax, 1e-30)), vec4f(LIFT)));
    let word = lifted.x | (lifted.y << 8u) | (lifted.z << 16u);
    // The shifts have dropped every exponent but the first, which the XOR clears with the biases.
    return word ^ (lifted.w << 24u) ^ (0x4b000000u ^ 0x80808080u);
}

fn sum_int8(word: u32) -> i32 {
    return dot4I8Packed(word, 0x01010101u);
}
