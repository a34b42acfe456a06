// The first half of best.wgsl. A thread finds the best of one group of a row: every GROUPS-th
// number, so that neighbours read neighbours.

fn run(number: u32, thread: u32) {
    let index = number * THREADS + thread;
    let row = index / GROUPS;
    if row >= step.outputs {
        return;
    }
    var best = NOBODY;
    for (var token = index % GROUPS; token < WIDTH; token += GROUPS) {
        best = better(best, entrant(row, token));
    }
    store_leader(index, best);
}
