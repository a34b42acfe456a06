// One thread's share of the decoding of a tile, for a GEMM: four columns of its pair of quads.

fn decode_pair(tile: u32, across: u32, matrix: u32, block: u32, four: u32) -> array<Decoded, 2> {
    // The last tile may reach past the piece. It repeats the last quad, and `finish` drops that.
    let quads = min(tile * UNIT_QUADS + across + vec2u(0u, ACROSS), vec2u(STRIPS * QUADS - 1u));
    let a = decode_a(locate_a(stored(matrix, quads.x / QUADS), quads.x % QUADS, block), four);
#if TWIN
    let b = decode_b(locate_b(stored(matrix, quads.x / QUADS), quads.x % QUADS, block), four);
#else
    let b = decode_a(locate_a(stored(matrix, quads.y / QUADS), quads.y % QUADS, block), four);
#endif
    return array(a, b);
}
