// The map and the rotation of a kernel that can compute any number of a row by itself, as `raw`.
// RoPE computes the other number that it needs a second time, which is cheaper than fetching it
// from another thread.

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
