// The first pass of top_k.wgsl. A thread finds the maximum of one group of a row. A group is every
// GROUPS-th value, so that neighbouring threads read neighbouring addresses.

fn run(group: u32, thread: u32) {
    let index = group * THREADS + thread;
    let row = index / GROUPS;
    if row >= step.outputs {
        return;
    }
    var top = LAST_KEY;
    for (var token = index % GROUPS; token < WIDTH; token += GROUPS) {
        top = first_of(top, sort_key(row, token));
    }
    store_group_max(index, top);
}
