// A tile of f32 in workgroup memory, with LINES lines of COLUMNS values. The layout of a fragment
// across threads is unspecified, so this is the only way from an accumulator to ordinary code.

// The stride is padded to avoid bank conflicts between the lines of a fragment.
const STRIDE = COLUMNS + select(8u, 4u, COLUMNS < 32u);

#if VECTOR_TILES
const ELEMENT = 4u;
var<workgroup> tile: array<vec4f, LINES * STRIDE / 4u>;
#else
const ELEMENT = 1u;
var<workgroup> tile: array<f32, LINES * STRIDE>;
#endif

fn load(line: u32, col4: u32) -> vec4f {
#if VECTOR_TILES
    return tile[line * (STRIDE / 4u) + col4];
#else
    let at = line * STRIDE + 4u * col4;
    return vec4f(tile[at], tile[at + 1u], tile[at + 2u], tile[at + 3u]);
#endif
}

fn store(line: u32, col4: u32, values: vec4f) {
#if VECTOR_TILES
    tile[line * (STRIDE / 4u) + col4] = values;
#else
    for (var i = 0u; i < 4u; i++) { // unroll
        tile[line * STRIDE + 4u * col4 + i] = values[i];
    }
#endif
}

fn put(line: u32, col: u32, fragment: Accumulator) {
    let at = line * (STRIDE / ELEMENT) + col / ELEMENT;
    coopStoreT(fragment, &tile[at], STRIDE / ELEMENT);
}

fn take(line: u32, col: u32) -> Accumulator {
    let at = line * (STRIDE / ELEMENT) + col / ELEMENT;
    return coopLoadT<Accumulator>(&tile[at], STRIDE / ELEMENT);
}
