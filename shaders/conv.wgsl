// A causal convolution over time. A thread takes one column of one sequence, and slides its last
// PAST inputs through registers. A slot is those PAST rows, oldest first.

fn run(group: u32, thread: u32) {
    let index = group * THREADS + thread;
    if index / WIDTH >= step.sequences {
        return;
    }
    let own = sequence(index / WIDTH);
    let col = index % WIDTH;
    let slot = own.slot * PAST * WIDTH + col;

    var recent: array<f32, PAST + 1u>;
    for (var i = 0u; i < PAST; i++) { // unroll
        recent[i] = select(load_slot(slot + i * WIDTH), 0.0, own.position == 0u);
    }
    for (var row = own.first_row; row < own.first_row + own.rows; row++) {
        recent[PAST] = x(row, col);
        var sum = recent[PAST] * tap(col * (PAST + 1u) + PAST);
        for (var i = 0u; i < PAST; i++) { // unroll
            sum += recent[i] * tap(col * (PAST + 1u) + i);
            recent[i] = recent[i + 1u];
        }
        write(row, col, mapped(row, col, sum, 0.0));
    }
    for (var i = 0u; i < PAST; i++) { // unroll
        store_slot(slot + i * WIDTH, recent[i]);
    }
}
