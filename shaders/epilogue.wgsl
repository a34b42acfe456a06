// The epilogue (the elementwise map, then RoPE) of a kernel whose `raw` can compute any value of a
// row on its own. RoPE recomputes the other value of its pair, which is cheaper than fetching it
// from another thread.

fn with_epilogue(row: u32, col: u32) -> f32 {
    let value = mapped(row, col, raw(row, col), 0.0);
#if ROPE
    let at = col % HEAD_DIM;
    if at < 2u * ROPE_PAIRS {
#if ROPE_NEOX
        let is_second = at >= ROPE_PAIRS;
        let pair = at % ROPE_PAIRS;
        let partner = select(col + ROPE_PAIRS, col - ROPE_PAIRS, is_second);
#else
        let is_second = at % 2u == 1u;
        let pair = at / 2u;
        let partner = select(col + 1u, col - 1u, is_second);
#endif
        let term = mapped(row, partner, raw(row, partner), 0.0) * angle(row, ROPE_PAIRS + pair);
        return value * angle(row, pair) + select(-term, term, is_second);
    }
#endif
    return value;
}
