// RMS and layer norms. A row is GROUPS groups of GROUP numbers, and a team of TEAM threads takes
// one group: it finds the moments, then emits the group's pairs.

var<private> own_moments: vec2f;

fn raw(row: u32, col: u32) -> f32 {
    return (x(row, col) - own_moments.x) * own_moments.y * gain(col) + bias(col);
}

fn run(number: u32, thread: u32) {
    let index = (number * THREADS + thread) / TEAM;
    let row = index / GROUPS;
    let group = index % GROUPS;
    // A team without a group still has to reach the barriers.
    own_moments = moments(min(row, row_count() - 1u), group, thread);
    if row >= row_count() {
        return;
    }
    const GROUP_PAIRS = ROW_PAIRS / GROUPS;
    for (var pair = thread % TEAM; pair < GROUP_PAIRS; pair += TEAM) {
        emit(row, group * GROUP_PAIRS + pair);
    }
}
