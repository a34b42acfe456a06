// Writes the numbers of finished.wgsl, two neighbours to a thread, since that is a word of a cache.
// A pair never crosses a multiple of SPAN, so the last of an odd span is a single number.

const SPAN_PAIRS = (SPAN + 1u) / 2u;

fn emit(row: u32, pair: u32) {
    let at = pair % SPAN_PAIRS * 2u;
    let col = pair / SPAN_PAIRS * SPAN + at;
    let is_whole = SPAN % 2u == 0u || at + 1u < SPAN;
    var y = vec2f(finished(row, col), 0.0);
    if is_whole {
        y.y = finished(row, col + 1u);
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
