// The epilogue of a kernel that can compute any number of a row by itself, as `raw`.
//
// A thread emits two neighbouring numbers, since that is a word of a cache. A pair never crosses
// a multiple of SPAN, so the last of an odd span is a single number. RoPE computes the other
// number that it needs a second time, which is cheaper than fetching it from another thread.

const SPAN_PAIRS = (SPAN + 1u) / 2u;

fn finished(row: u32, col: u32) -> f32 {
    let own = mapped(row, col, raw(row, col), 0.0);
#if ROPE
    let at = col % HEAD;
    if at < 2u * PAIRS {
#if HALVES
        let is_second = at >= PAIRS;
        let pair = at % PAIRS;
        let partner = select(col + PAIRS, col - PAIRS, is_second);
#else
        let is_second = at % 2u == 1u;
        let pair = at / 2u;
        let partner = select(col + 1u, col - 1u, is_second);
#endif
        let turn = mapped(row, partner, raw(row, partner), 0.0) * angle(row, PAIRS + pair);
        return own * angle(row, pair) + select(-turn, turn, is_second);
    }
#endif
    return own;
}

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
