// Conversions between f32 and pairs of f16 that come out the same on every driver.

const LARGEST_F16 = 65504.0;
const SMALLEST_NORMAL_F16 = 0x1p-14;
// A subnormal f16 is its ten low bits times this.
const SUBNORMAL_F16_STEP = 0x1p-24;

// Some drivers truncate, which would bias the KV cache, so this rounds to nearest even first.
fn pack_rounded(pair: vec2f) -> u32 {
    let bits = bitcast<vec2u>(clamp(pair, vec2f(-LARGEST_F16), vec2f(LARGEST_F16)));
    let rounded = (bits + 0xfffu + ((bits >> vec2u(13u)) & vec2u(1u))) & vec2u(0xffffe000u);
    return pack2x16float(bitcast<vec2f>(rounded));
}

// A driver may flush subnormal f16 to zero. That hardly changes a single weight or key, but would
// erase the whole block of a scale, and Q6_K's scales are subnormal for weights under 0.25. So
// these two convert such numbers with integers.
fn pack_scales(pair: vec2f) -> u32 {
    let signs = (bitcast<vec2u>(pair) >> vec2u(16u)) & vec2u(0x8000u);
    let subnormal = signs | vec2u(round(abs(pair) / SUBNORMAL_F16_STEP));
    let normal = (vec2u(pack_rounded(pair)) >> vec2u(0u, 16u)) & vec2u(0xffffu);
    let halves = select(normal, subnormal, abs(pair) < vec2f(SMALLEST_NORMAL_F16));
    return halves.x | (halves.y << 16u);
}

fn unpack_scales(word: u32) -> vec2f {
    let halves = vec2u(word) << vec2u(16u, 0u);
    // This is SUBNORMAL_F16_STEP, with the sign of each half.
    let steps = bitcast<vec2f>((halves & vec2u(0x80000000u)) | vec2u(103u << 23u));
    let subnormal = vec2f((vec2u(word) >> vec2u(0u, 16u)) & vec2u(0x3ffu)) * steps;
    let converted = unpack2x16float(word);
    return select(converted, subnormal, converted == vec2f());
}
