// The fast Walsh-Hadamard transform of each run in a row of ROW_QUADS quads. A thread takes a quad,
// and a reduction group a run. Two stages lie within the quad, and each further one is a shuffle.

fn run(group: u32, thread: u32) {
    // It may share a dispatch with a kernel that has rows in a step in which it has none.
    if row_count() == 0u {
        return;
    }
    let index = group * THREADS + thread;
    let quad = index % ROW_QUADS;
    // Threads past the last row must still reach the barriers.
    let row = min(index / ROW_QUADS, row_count() - 1u);
    var y = read_x(row, 0u, quad) * SCALE;
    y = y.yxwz + y * vec4f(1.0, -1.0, 1.0, -1.0);
    y = y.zwxy + y * vec4f(1.0, 1.0, -1.0, -1.0);
    for (var i = 0u; i < REDUCE_STEPS; i++) { // unroll
        y = shuffle_xor(y, thread, 1u << i) + select(y, -y, (thread & (1u << i)) != 0u);
    }
    if row == index / ROW_QUADS {
        for (var i = 0u; i < 4u; i++) { // unroll
            write(row, 4u * quad + i, y[i]);
        }
    }
}
