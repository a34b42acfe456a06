// A tile of f16 in workgroup memory, from which cooperative matrices load. It has LINES lines of
// COLUMNS values.

// The stride is padded to avoid bank conflicts between the lines of a fragment.
const STRIDE = COLUMNS + 8u;

// Metal loads fragments only through pointers to scalars.
#if VECTOR_TILES
const ELEMENT = 4u;
var<workgroup> tile: array<vec4h, LINES * STRIDE / 4u>;
#else
const ELEMENT = 1u;
var<workgroup> tile: array<f16, LINES * STRIDE>;
#endif

fn store(line: u32, col4: u32, values: vec4h) {
#if VECTOR_TILES
    tile[line * (STRIDE / 4u) + col4] = values;
#else
    for (var i = 0u; i < 4u; i++) { // unroll
        tile[line * STRIDE + 4u * col4 + i] = values[i];
    }
#endif
}

fn store_octet(line: u32, octet: u32, values: mat2x4h) {
    store(line, 2u * octet, values[0]);
    store(line, 2u * octet + 1u, values[1]);
}

// Loads a fragment whose rows are lines of the tile.
fn rows(line: u32, col: u32) -> Operand {
    let at = line * (STRIDE / ELEMENT) + col / ELEMENT;
    return coopLoadT<Operand>(&tile[at], STRIDE / ELEMENT);
}

// Loads a fragment whose columns are lines of the tile.
fn transposed(line: u32, col: u32) -> Operand {
    let at = line * (STRIDE / ELEMENT) + col / ELEMENT;
    return coopLoad<Operand>(&tile[at], STRIDE / ELEMENT);
}
