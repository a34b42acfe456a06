// RMS norm and layer norm. A row is GROUPS groups of GROUP values, each normalised on its own.
// REDUCE_WIDTH threads take one group: they compute its moments, then emit its values in pairs.

var<private> group_moments: vec2f;

fn raw(row: u32, col: u32) -> f32 {
    return (x(row, col) - group_moments.x) * group_moments.y * gain(col) + bias(col);
}

fn run(workgroup: u32, thread: u32) {
    // It may share a dispatch with a kernel that has rows in a step in which it has none.
    if row_count() == 0u {
        return;
    }
    let index = (workgroup * THREADS + thread) / REDUCE_WIDTH;
    let row = index / GROUPS;
    let group = index % GROUPS;
    // Threads past the last row must still reach the barriers.
    group_moments = moments(min(row, row_count() - 1u), group, thread);
#if ROUNDS
    // A row is one group, and goes out in quads, which are also rounded for the next GEMV.
    let own_row = min(row, row_count() - 1u);
    for (var first = 0u; first < ROUNDED_QUADS; first += REDUCE_WIDTH) {
        let col4 = min(first + thread % REDUCE_WIDTH, ROUNDED_QUADS - 1u);
        let is_live = row == own_row && col4 == first + thread % REDUCE_WIDTH;
        var y = vec4f();
        for (var i = 0u; i < 4u; i++) { // unroll
            y[i] = with_epilogue(own_row, 4u * col4 + i);
        }
        if is_live {
            for (var i = 0u; i < 4u; i++) { // unroll
                write(row, 4u * col4 + i, y[i]);
            }
        }
        if row_count() <= ROUNDED_ROWS {
            round_quad(own_row * ROUNDED_QUADS + col4, y, next_gain(col4), is_live);
        }
    }
#else
    if row >= row_count() {
        return;
    }
    const GROUP_PAIRS = ROW_PAIRS / GROUPS;
    for (var pair = thread % REDUCE_WIDTH; pair < GROUP_PAIRS; pair += REDUCE_WIDTH) {
        emit(row, group * GROUP_PAIRS + pair);
    }
#endif
}
