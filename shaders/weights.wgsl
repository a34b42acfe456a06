// Dequantises one weight matrix. This and codebook.wgsl are the only shaders that know an encoding;
// src/formats/quant/layout.rs defines the layout. Floats are its simplest case, with 16 or 32 words
// to a block and no scales.
//
// A kernel calls `prepare` once, `locate` for a block, then `levels` and `scales` for each four
// columns of it. The compiler merges loads of the same word, as no store comes between them.
//
// With ONE_ROW, a block's `quad` is instead a row of the strip, and all four components of each
// result are that row's, of which the compiler keeps one. Loads then go through prefetch.wgsl.

#if TABLE
// The table is in workgroup memory because indexing a constant array would cost a chain of selects,
// or scratch memory.
var<workgroup> table: array<f32, 16>;
#endif

fn prepare(thread: u32) {
#if TABLE
    if thread < 16u {
        table[thread] = f32(extractBits(TABLE_BYTES[thread / 4u], thread % 4u * 8u, 8u));
    }
    workgroupBarrier();
#endif
}

fn locate(strip: u32, quad: u32, block: u32) -> Block {
    let super_block = (strip * SUPER_BLOCKS + block / SUB_BLOCKS) * SUPER_BLOCK_BYTES;
    let groups = super_block + HEADER_BYTES + block % SUB_BLOCKS * BLOCK_BYTES;
    return Block(quad, 0u, super_block, groups, groups + GROUP_BYTES);
}

// Returns a word of the codes. That of the block's second half lies `half_words` further on.
fn word(block: Block, index: u32, half_words: u32) -> vec4u {
    let own = index + block.half * half_words;
#if ONE_ROW
    let at = block.codes * (LANES / 4u) + block.quad + own * LANES;
    return vec4u(prefetched(6u + index, load_word(at)));
#else
    return load(block.codes * (LANES / 16u) + block.quad + own * QUADS);
#endif
}

#if CODED
// Returns the bits that one bit plane holds of four columns' codes, one column to a byte.
fn plane(block: Block, first_word: u32, width: u32, col4: u32) -> vec4u {
    let shift = (col4 * width) % 8u + (block.half * 4u * width) % 8u;
    let bits = word(block, first_word + col4 * width / 8u, width / 2u) >> vec4u(shift);
    return bits & vec4u(0x01010101u * ((1u << width) - 1u));
}

fn level(codes: vec4u, byte: u32) -> vec4f {
    let code = (codes >> vec4u(8u * byte)) & vec4u(0xffu);
#if TABLE
    return vec4f(table[code.x], table[code.y], table[code.z], table[code.w]);
#else
    return vec4f(code);
#endif
}

#if SUPER_BLOCK_SCALE
fn load_f16(block: Block, index: u32) -> vec4f {
    let at = block.super_block + 2u * index;
#if ONE_ROW
    let two = prefetched(index, load_word(at * (LANES / 4u) + block.quad / 2u));
    return unpack_scales(two >> (block.quad % 2u * 16u)).xxxx;
#else
    let first = at * (LANES / 4u) + 2u * block.quad;
    return vec4f(unpack_scales(load_word(first)), unpack_scales(load_word(first + 1u)));
#endif
}
#endif

#if GROUP_SCALE
// Returns each row's byte at the top of its word, so that one shift can zero-extend or sign-extend
// it.
fn bytes(block: Block, start: u32, index: u32) -> vec4u {
    let at = start + index;
#if ONE_ROW
    let four = prefetched(2u + index, load_word(at * (LANES / 4u) + block.quad / 4u));
    return vec4u(four << (24u - block.quad % 4u * 8u));
#else
    return vec4u(load_word(at * (LANES / 4u) + block.quad)) << vec4u(24u, 16u, 8u, 0u);
#endif
}
#endif
#endif

// Returns the levels of columns `4 * col4` to `4 * col4 + 3` of a block.
fn levels(block: Block, col4: u32) -> Levels {
#if CODED
#if CODEBOOK
    let codes = look_up_codes(block, col4);
#else
    var codes = plane(block, 0u, LOW_BITS, col4) * LEVEL_STEP;
#endif
#if TWO_PLANES
    codes |= plane(block, LOW_BITS, HIGH_BITS, col4) << vec4u(LOW_BITS);
#endif
#if INT8
    // The dot product is signed, so 128 is subtracted from 8-bit codes, as it was from ZERO.
    return codes ^ vec4u(select(0u, 0x80808080u, LOW_BITS == 8u));
#else
    return mat4x4f(level(codes, 0u), level(codes, 1u), level(codes, 2u), level(codes, 3u));
#endif
#elif F16
    let left = word(block, 2u * col4, 8u);
    let right = word(block, 2u * col4 + 1u, 8u);
    return transpose(mat4x4f(
        vec4f(unpack2x16float(left.x), unpack2x16float(right.x)),
        vec4f(unpack2x16float(left.y), unpack2x16float(right.y)),
        vec4f(unpack2x16float(left.z), unpack2x16float(right.z)),
        vec4f(unpack2x16float(left.w), unpack2x16float(right.w)),
    ));
#elif E4M3
    let bytes = word(block, col4, 4u);
    var columns: mat4x4f;
    for (var col = 0u; col < 4u; col++) { // unroll
        let top = bytes << vec4u(24u - 8u * col);
        let normal = bitcast<vec4f>(((top >> vec4u(4u)) & vec4u(0x07f00000u)) + (120u << 23u));
        // Only under an exponent of 0 is the second the smaller.
        let magnitude = min(normal, 2.0 * normal - 1.0 / 64.0);
        columns[col] = bitcast<vec4f>(bitcast<vec4u>(magnitude) | (top & vec4u(0x80000000u)));
    }
    return columns;
#elif BF16
    let left = word(block, 2u * col4, 8u);
    let right = word(block, 2u * col4 + 1u, 8u);
    return mat4x4f(
        bitcast<vec4f>(left << vec4u(16u)),
        bitcast<vec4f>(left & vec4u(0xffff0000u)),
        bitcast<vec4f>(right << vec4u(16u)),
        bitcast<vec4f>(right & vec4u(0xffff0000u)),
    );
#else
    return mat4x4f(
        bitcast<vec4f>(word(block, 4u * col4, 16u)),
        bitcast<vec4f>(word(block, 4u * col4 + 1u, 16u)),
        bitcast<vec4f>(word(block, 4u * col4 + 2u, 16u)),
        bitcast<vec4f>(word(block, 4u * col4 + 3u, 16u)),
    );
#endif
}

// Returns the scales of the group that contains those four columns.
fn scales(block: Block, col4: u32) -> Scales {
    var scale = vec4f(1.0);
    var offset = vec4f();
#if CODED
#if SUPER_BLOCK_SCALE
    scale = load_f16(block, 0u);
#endif
#if MIN
    offset = load_f16(block, 1u);
#endif
#if CODEBOOK
    scale *= odd_scale(block, col4);
#elif GROUP_SCALE
    let at = block.groups + (4u * col4 + 16u * block.half) / GROUP * (GROUP_BYTES * GROUP / 32u);
    let first = bytes(block, at, 0u);
#if NIBBLES
    scale *= vec4f((first >> vec4u(24u)) & vec4u(15u));
    offset *= vec4f(first >> vec4u(28u));
#elif E8M0
    // The two lowest exponents give subnormal scales, which a GPU flushes to zero.
    scale *= bitcast<vec4f>((max(first >> vec4u(24u), vec4u(1u)) - 1u) << vec4u(23u));
#elif E4M3
    let byte = first >> vec4u(24u);
    let normal = bitcast<vec4f>((byte << vec4u(20u)) + ((127u - 8u) << 23u));
    scale *= select(normal, vec4f(byte) / 1024.0, byte < vec4u(8u));
#else
    scale *= vec4f(bitcast<vec4i>(first) >> vec4u(24u));
#if MIN
    offset *= vec4f(bitcast<vec4i>(bytes(block, at, 1u)) >> vec4u(24u));
#endif
#endif
#endif
#if !MIN
    offset = scale * ZERO;
#endif
#endif
    return Scales(scale, offset);
}

// Returns the dequantised weights or, with INT8, their levels and scales.
fn decode(block: Block, col4: u32) -> Decoded {
    return scaled(levels(block, col4), scales(block, col4));
}

#if ONE_ROW
// Returns the dequantised weights of half a block, which share their scales in every format.
fn decode_half(whole: Block, half: u32) -> mat4x4f {
    var block = whole;
    block.half = half;
    var weights: mat4x4f;
    for (var col4 = 0u; col4 < 4u; col4++) { // unroll
        weights[col4] = transpose(scaled(levels(block, col4), scales(block, 0u)))[0];
    }
    return weights;
}
#endif
