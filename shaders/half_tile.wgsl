// A tile of f16 in workgroup memory, from which cooperative matrices load. It has LINES lines of
// COLUMNS values along the dimension that is summed over, so a fragment's lines are whole vectors.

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

// The lines are the rows of a left operand, and the columns of a right one.
fn fragment(line: u32, col: u32) -> Operand {
    let at = line * (STRIDE / ELEMENT) + col / ELEMENT;
#if LEFT
    return coopLoadT<Operand>(&tile[at], STRIDE / ELEMENT);
#else
    return coopLoad<Operand>(&tile[at], STRIDE / ELEMENT);
#endif
}
