// Decodes one weight matrix: with codebook.wgsl, the only code that knows an encoding. The layout
// is in src/quant/layout.rs.
// Floats are the simplest case of it, with 16 or 32 words to a block and no scales.
//
// A kernel calls `prepare` once, `locate` for a block, then `levels` and `scales` for each four
// columns of it. Calls that need the same word load it once, as there is no store between them.

#if TABLE
// Indexing a constant array would cost a chain of selects, or scratch memory.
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
    let span = (strip * SPANS + block / SPAN_BLOCKS) * SPAN_BYTES;
    let groups = span + HEADER_BYTES + block % SPAN_BLOCKS * BLOCK_BYTES;
    return Block(quad, span, groups, groups + GROUP_BYTES);
}

fn word(block: Block, index: u32) -> vec4u {
    return load(block.codes * (LANES / 16u) + block.quad + index * QUADS);
}

#if CODED
// The bits that one plane has of four columns' codes, a column to a byte.
fn plane(block: Block, first_word: u32, width: u32, four: u32) -> vec4u {
    let bits = word(block, first_word + four * width / 8u) >> vec4u(four * width % 8u);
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

#if SPAN_SCALE
fn halves(block: Block, at: u32) -> vec4f {
    let eight = load(at * (LANES / 16u) + block.quad / 2u);
    let own = select(eight.xy, eight.zw, block.quad % 2u == 1u);
    return vec4f(unpack2x16float(own.x), unpack2x16float(own.y));
}
#endif

#if GROUP_SCALE
// Each byte comes at the top of its word, so one shift extends it with or without a sign.
fn bytes(block: Block, at: u32) -> vec4u {
    let own = load(at * (LANES / 16u) + block.quad / 4u)[block.quad % 4u];
    return vec4u(own) << vec4u(24u, 16u, 8u, 0u);
}
#endif
#endif

// The levels of columns `4 * four` to `4 * four + 3` of a block.
fn levels(block: Block, four: u32) -> Levels {
#if CODED
#if CODEBOOK
    let codes = looked_up(block, four);
#else
    var codes = plane(block, 0u, LOW_BITS, four) * LEVEL_STEP;
#endif
#if TWO_PLANES
    codes |= plane(block, LOW_BITS, HIGH_BITS, four) << vec4u(LOW_BITS);
#endif
#if BYTES
    // The dot product is signed, so codes of eight bits lose 128, as ZERO has.
    return codes ^ vec4u(select(0u, 0x80808080u, LOW_BITS == 8u));
#else
    return mat4x4f(level(codes, 0u), level(codes, 1u), level(codes, 2u), level(codes, 3u));
#endif
#elif F16
    let left = word(block, 2u * four);
    let right = word(block, 2u * four + 1u);
    return transpose(mat4x4f(
        vec4f(unpack2x16float(left.x), unpack2x16float(right.x)),
        vec4f(unpack2x16float(left.y), unpack2x16float(right.y)),
        vec4f(unpack2x16float(left.z), unpack2x16float(right.z)),
        vec4f(unpack2x16float(left.w), unpack2x16float(right.w)),
    ));
#elif BF16
    let left = word(block, 2u * four);
    let right = word(block, 2u * four + 1u);
    return mat4x4f(
        bitcast<vec4f>(left << vec4u(16u)),
        bitcast<vec4f>(left & vec4u(0xffff0000u)),
        bitcast<vec4f>(right << vec4u(16u)),
        bitcast<vec4f>(right & vec4u(0xffff0000u)),
    );
#else
    return mat4x4f(
        bitcast<vec4f>(word(block, 4u * four)),
        bitcast<vec4f>(word(block, 4u * four + 1u)),
        bitcast<vec4f>(word(block, 4u * four + 2u)),
        bitcast<vec4f>(word(block, 4u * four + 3u)),
    );
#endif
}

// The scales of the group that those columns belong to.
fn scales(block: Block, four: u32) -> Scales {
    var scale = vec4f(1.0);
    var least = vec4f();
#if CODED
#if SPAN_SCALE
    scale = halves(block, block.span);
#endif
#if MIN
    least = halves(block, block.span + 2u);
#endif
#if CODEBOOK
    scale *= odd_scale(block, four);
#elif GROUP_SCALE
    let at = block.groups + 4u * four / GROUP * (GROUP_BYTES * GROUP / 32u);
    let first = bytes(block, at);
#if NIBBLES
    scale *= vec4f((first >> vec4u(24u)) & vec4u(15u));
    least *= vec4f(first >> vec4u(28u));
#elif E8M0
    // The two lowest exponents are subnormal, which a GPU takes for zero.
    scale *= bitcast<vec4f>((max(first >> vec4u(24u), vec4u(1u)) - 1u) << vec4u(23u));
#elif E4M3
    let byte = first >> vec4u(24u);
    let normal = bitcast<vec4f>((byte << vec4u(20u)) + ((127u - 8u) << 23u));
    scale *= select(normal, vec4f(byte) / 1024.0, byte < vec4u(8u));
#else
    scale *= vec4f(bitcast<vec4i>(first) >> vec4u(24u));
#if MIN
    least *= vec4f(bitcast<vec4i>(bytes(block, at + 1u)) >> vec4u(24u));
#endif
#endif
#endif
#if !MIN
    least = scale * ZERO;
#endif
#endif
    return Scales(scale, least);
}

// The weights themselves; with BYTES, their levels and scales.
fn decode(block: Block, four: u32) -> Decoded {
    return scaled(levels(block, four), scales(block, four));
}
