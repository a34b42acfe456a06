// One shard of an f16 KV cache: PAGES pages from FIRST_PAGE on, each with HEADS tiles.
//
// A tile is PAGE positions of CHUNKS chunks, and a chunk is eight f16 in a vec4u; a head is padded
// with zeros to whole chunks. The strides make attention's reads coalesce: neighbouring threads
// read neighbouring positions of keys, and neighbouring chunks of values.

fn address(page: u32, head: u32, position: u32, chunk: u32) -> u32 {
    let tile = page * HEADS + head;
    return tile * PAGE * CHUNKS + position * POSITION_STRIDE + chunk * CHUNK_STRIDE;
}

#if WRITES
// Writes columns `col` and `col + 1` of a token's row. `col` is even within its head.
fn write(row: u32, col: u32, pair: vec2f) {
    let page = cache_slot(row) / PAGE - FIRST_PAGE;
    if page >= PAGES {
        return;
    }
    let chunk = address(page, col / DIM, cache_slot(row) % PAGE, col % DIM / 8u);
    store(4u * chunk + col % DIM % 8u / 2u, pack_rounded(pair));
}
#else
// `page` counts from FIRST_PAGE.
fn read(page: u32, head: u32, position: u32, chunk: u32) -> mat2x4f {
    let words = load(address(page, head, position, chunk));
    return mat2x4f(
        vec4f(unpack2x16float(words.x), unpack2x16float(words.y)),
        vec4f(unpack2x16float(words.z), unpack2x16float(words.w)),
    );
}

#if HALF
fn read_halves(page: u32, head: u32, position: u32, chunk: u32) -> mat2x4h {
    let words = load(address(page, head, position, chunk));
    return mat2x4h(bitcast<vec4h>(words.xy), bitcast<vec4h>(words.zw));
}
#endif
#endif
