// Activations as signed bytes, four to a word, for packed dot products.

// Rounds numbers of a block whose `largest` magnitude becomes 127.
fn to_bytes(x: vec4f, largest: f32) -> u32 {
    // Adding 2^23 leaves the rounded number in the lowest bits, where 128 lifts it above zero.
    const LIFT = 8388608.0 + 128.0;
    let lifted = bitcast<vec4u>(fma(x, vec4f(127.0 / max(largest, 1e-30)), vec4f(LIFT)));
    let word = lifted.x | (lifted.y << 8u) | (lifted.z << 16u);
    // The shifts have dropped every exponent but the first.
    return word ^ (lifted.w << 24u) ^ (0x4b000000u ^ 0x80808080u);
}

fn byte_sum(word: u32) -> i32 {
    return dot4I8Packed(word, 0x01010101u);
}
