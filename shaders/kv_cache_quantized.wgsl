// One shard of a quantised KV cache: PAGES pages from FIRST_PAGE on, each with HEADS tiles.
//
// A tile has chunks in the order of kv_cache.wgsl, each eight codes of BITS bits. After them comes
// one word for every eight chunks, with the f16 scales of their two blocks. A value is
// `(code - ZERO) * scale`. With four bits, a chunk's first four codes are the low nibbles.

const CHUNK_WORDS = BITS / 4u;
const ZERO = f32(1u << (BITS - 1u));
const TILE_WORDS = PAGE * (CHUNKS * CHUNK_WORDS + SCALE_WORDS);

fn address(page: u32, head: u32, position: u32, chunk: u32) -> u32 {
    let within = position * POSITION_STRIDE + chunk * CHUNK_STRIDE;
    return (page * HEADS + head) * TILE_WORDS + within * CHUNK_WORDS;
}

fn scale_address(page: u32, head: u32, position: u32, chunk: u32) -> u32 {
    let first = (page * HEADS + head) * TILE_WORDS + PAGE * CHUNKS * CHUNK_WORDS;
    return first + chunk / 8u * PAGE + position;
}

#if WRITES
fn encode(x: vec4f, scale: f32) -> u32 {
    let level = round(x * select(1.0 / scale, 0.0, scale == 0.0));
    let code = vec4u(clamp(level + ZERO, vec4f(), vec4f(2.0 * ZERO - 1.0)));
    return code.x | (code.y << 8u) | (code.z << 16u) | (code.w << 24u);
}

// `scales` holds the scale of this chunk's block and that of the next block.
fn write(row: u32, head: u32, chunk: u32, x: mat2x4f, scales: vec2f) {
    let page = cache_slot(row) / PAGE - FIRST_PAGE;
    if page >= PAGES {
        return;
    }
    let at = address(page, head, cache_slot(row) % PAGE, chunk);
#if NIBBLES
    store(at, encode(x[0], scales.x) | (encode(x[1], scales.x) << 4u));
#else
    store(at, encode(x[0], scales.x));
    store(at + 1u, encode(x[1], scales.x));
#endif
    if chunk % 8u == 0u {
        store(scale_address(page, head, cache_slot(row) % PAGE, chunk), pack_scales(scales));
    }
}
#else
fn decode(word: u32, scale: f32) -> vec4f {
    let codes = (vec4u(word) >> vec4u(0u, 8u, 16u, 24u)) & vec4u(0xffu);
    return fma(vec4f(codes), vec4f(scale), vec4f(-ZERO * scale));
}

// `page` counts from FIRST_PAGE.
fn read(page: u32, head: u32, position: u32, chunk: u32) -> mat2x4f {
    let scales = load(scale_address(page, head, position, chunk));
    let scale = unpack_scales(scales >> (chunk % 8u / 4u * 16u)).x;
    let at = address(page, head, position, chunk);
#if NIBBLES
    let words = vec2u(load(at), load(at) >> 4u) & vec2u(0x0f0f0f0fu);
#else
    let words = vec2u(load(at), load(at + 1u));
#endif
    return mat2x4f(decode(words.x, scale), decode(words.y, scale));
}

#if HALF
fn read_halves(page: u32, head: u32, position: u32, chunk: u32) -> mat2x4h {
    let values = read(page, head, position, chunk);
    return mat2x4h(vec4h(values[0]), vec4h(values[1]));
}
#endif
#endif
