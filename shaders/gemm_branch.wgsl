// One thread's share of dequantising a GEMM's tile, for one branch: four columns of the thread's
// pair of quads.

fn decode_pair(tile: u32, tx: u32, matrix: u32, block: u32, col4: u32) -> array<Decoded, 2> {
    // The last tile may reach past the shard. It repeats the last quad, and `epilogue` drops that.
    let quads = min(tile * UNIT_QUADS + tx + vec2u(0u, THREADS_X), vec2u(STRIPS * QUADS - 1u));
    let a = decode_a(locate_a(strip_index(matrix, quads.x / QUADS), quads.x % QUADS, block), col4);
#if GATED
    let b = decode_b(locate_b(strip_index(matrix, quads.x / QUADS), quads.x % QUADS, block), col4);
#else
    let b = decode_a(locate_a(strip_index(matrix, quads.y / QUADS), quads.y % QUADS, block), col4);
#endif
    return array(a, b);
}
