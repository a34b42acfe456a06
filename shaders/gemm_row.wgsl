// One thread's share of dequantising a tile for gemm_coop_matrices.wgsl, for one branch: half a
// block of one row. Lines from 4 * THREADS_X on are the second quad of each pair.

fn decode_row(tile: u32, line: u32, matrix: u32, block: u32, half: u32) -> mat4x4f {
#if GATED
    let own = tile * UNIT_QUADS * 4u + line % (4u * THREADS_X);
#else
    let own = tile * UNIT_QUADS * 4u + line;
#endif
    // The last tile may reach past the shard. It repeats the last row, and `epilogue` drops that.
    let row = min(own, STRIPS * LANES - 1u);
    let strip = strip_index(matrix, row / LANES);
#if GATED
    if line >= 4u * THREADS_X {
        return decode_half_b(locate_b(strip, row % LANES, block), half);
    }
#endif
    return decode_half_a(locate_a(strip, row % LANES, block), half);
}
