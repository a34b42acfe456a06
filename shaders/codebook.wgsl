// Decodes the codes and scales of a codebook format (the i-quants), for weights.wgsl.
// `quant::codebook` in kiln-formats defines the layout. The codebook's entries lie at the start of
// the weights' own buffer: at up to 8 KiB they would crowd workgroup memory, and the GPU's cache
// holds them anyway.

fn field(bits: vec4u, at: u32, width: u32) -> vec4u {
    return (bits >> vec4u(at)) & vec4u((1u << width) - 1u);
}

fn extras(block: Block) -> vec4u {
#if EVEN_SIGNS
    var bits = word(block, 0u, 0u) >> vec4u(28u);
#else
    var bits = vec4u();
#endif
#if GROUP_SCALE
    for (var byte = 0u; byte < GROUP_BYTES; byte++) { // unroll
        bits |= (bytes(block, block.groups, byte) >> vec4u(24u)) << vec4u(SPARE_BITS + 8u * byte);
    }
#endif
    return bits;
}

fn sign_word(block: Block) -> vec4u {
#if EVEN_SIGNS
    let seven = word(block, 0u, 0u) & vec4u(0x0fffffffu);
    var parity = seven ^ (seven << vec4u(16u));
    parity ^= parity << vec4u(8u);
    parity ^= parity << vec4u(4u);
    return seven | (parity & vec4u(0xf0000000u));
#elif SHARED_SIGNS
    return field(extras(block), SIGNS_AT, SIGN_BITS) * (0xffffffffu / ((1u << SIGN_BITS) - 1u));
#else
    return word(block, 0u, 0u);
#endif
}

// Returns the codes of four columns, one to a byte.
fn look_up_codes(block: Block, col4: u32) -> vec4u {
    let octet = col4 / 2u + 2u * block.half;
    let half = col4 % 2u;
    let point = half % INDEX_WORDS;
    let low = field(word(block, SIGN_WORDS + point, 0u), 8u * octet, 8u);
    let high = field(extras(block), (4u * point + octet) * INDEX_HIGH_BITS, INDEX_HIGH_BITS);
    let index = low | (high << vec4u(8u));
    let entries = vec4u(entry(index.x), entry(index.y), entry(index.z), entry(index.w));
    let magnitudes = (entries >> vec4u(4u * (half - point))) & vec4u(0x07070707u);
    let signs = (sign_word(block) << vec4u(octet)) >> vec4u(4u * half);
    return magnitudes | (signs & vec4u(0x08080808u));
}

fn odd_scale(block: Block, col4: u32) -> vec4f {
    let group = (4u * col4 + 16u * block.half) / GROUP;
    let n = field(extras(block), SCALES_AT + group * SCALE_BITS, SCALE_BITS);
    return vec4f(2u * n + 1u) / DIVISOR;
}
