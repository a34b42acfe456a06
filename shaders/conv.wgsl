// A causal depthwise convolution over time. A thread takes one column of one sequence, and slides a
// window of its last HISTORY inputs through registers. A sequence's state slot holds those HISTORY
// rows, oldest first. The taps are DILATION rows apart.

alias Recent = array<f32, HISTORY + 1u>;

fn save(slot: u32, col: u32, window: ptr<function, Recent>) {
    for (var i = 0u; i < HISTORY; i++) { // unroll
        store_slot((slot * HISTORY + i) * WIDTH + col, (*window)[i]);
    }
}

fn run(group: u32, thread: u32) {
    let index = group * THREADS + thread;
    if index / WIDTH >= step.sequences {
        return;
    }
    let seq = sequence(index / WIDTH);
    let col = index % WIDTH;
    let slot = seq.slot * HISTORY * WIDTH + col;

    var window: Recent;
    for (var i = 0u; i < HISTORY; i++) { // unroll
        window[i] = select(load_slot(slot + i * WIDTH), 0.0, seq.position == 0u);
    }
    for (var row = seq.first_row; row < seq.first_row + seq.rows; row++) {
        window[HISTORY] = x(row, col);
        var sum = window[HISTORY] * tap(col * (EARLIER_TAPS + 1u) + EARLIER_TAPS);
        for (var i = 0u; i < EARLIER_TAPS; i++) { // unroll
            sum += window[i * DILATION] * tap(col * (EARLIER_TAPS + 1u) + i);
        }
        for (var i = 0u; i < HISTORY; i++) { // unroll
            window[i] = window[i + 1u];
        }
        write(row, col, mapped(row, col, sum, 0.0));
        if marked_slot(row) != NO_SLOT {
            save(marked_slot(row), col, &window);
        }
    }
    save(seq.slot, col, &window);
}
