// RMS norm and layer norm. A row is GROUPS groups of GROUP values, each normalised on its own.
// REDUCE_WIDTH threads take one group: they compute its moments, then emit its values in pairs.

var<private> group_moments: vec2f;

fn raw(row: u32, col: u32) -> f32 {
    return (x(row, col) - group_moments.x) * group_moments.y * gain(col) + bias(col);
}

fn run(workgroup: u32, thread: u32) {
    let index = (workgroup * THREADS + thread) / REDUCE_WIDTH;
    let row = index / GROUPS;
    let group = index % GROUPS;
    // Threads past the last row must still reach the barriers.
    group_moments = moments(min(row, row_count() - 1u), group, thread);
    if row >= row_count() {
        return;
    }
    const GROUP_PAIRS = ROW_PAIRS / GROUPS;
    for (var pair = thread % REDUCE_WIDTH; pair < GROUP_PAIRS; pair += REDUCE_WIDTH) {
        emit(row, group * GROUP_PAIRS + pair);
    }
}
