// The mean of each run of GROUP values. A workgroup takes one run, of which a row has GROUPS.

fn run(group: u32, thread: u32) {
    let row = group / GROUPS;
    if row >= row_count() {
        return;
    }
    var sum = 0.0;
    for (var col = thread; col < GROUP; col += THREADS) {
        sum += x(row, group % GROUPS * GROUP + col);
    }
    sum = reduce_sum(vec4f(sum), thread, 1u, THREADS).x;
    if thread == 0u {
        write(row, group % GROUPS, sum / f32(GROUP));
    }
}
