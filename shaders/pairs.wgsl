// Writes the results of epilogue.wgsl. A thread writes two neighbouring values, since they make one
// word of an f16 KV cache. A pair never crosses a multiple of SEGMENT, so a segment of odd length
// ends in a single value.

const SEGMENT_PAIRS = (SEGMENT + 1u) / 2u;

fn emit(row: u32, pair: u32) {
    let at = pair % SEGMENT_PAIRS * 2u;
    let col = pair / SEGMENT_PAIRS * SEGMENT + at;
    let is_whole = SEGMENT % 2u == 0u || at + 1u < SEGMENT;
    var y = vec2f(with_epilogue(row, col), 0.0);
    if is_whole {
        y.y = with_epilogue(row, col + 1u);
    }
#if CACHE
    write_cache(row, col, y);
#else
    write(row, col, y.x);
    if is_whole {
        write(row, col + 1u, y.y);
    }
#endif
}
