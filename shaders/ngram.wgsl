// The hashes of n-grams, as rows for gather.wgsl to look up. It must agree with `NgramHash` in
// ir/src/op/ngram.rs. A thread takes one head of one sequence, and has a copy of its own of the
// last HISTORY tokens in the state slot. A 64-bit number is a vec2u with the low word first.

fn times(a: u32, b: vec2u) -> vec2u {
    let low = vec2u(a, b.x) & vec2u(0xffffu);
    let high = vec2u(a, b.x) >> vec2u(16u);
    let first = high.x * low.y + ((low.x * low.y) >> 16u);
    let second = low.x * high.y + (first & 0xffffu);
    return vec2u(a * b.x, high.x * high.y + (first >> 16u) + (second >> 16u) + a * b.y);
}

// Long division, a bit at a time. `size` is at most 2^31, so twice a remainder fits in a word.
fn modulo(number: vec2u, size: u32) -> u32 {
    var rest = number.y % size;
    for (var bit = opaque(32u); bit > 0u; bit--) {
        rest = 2u * rest + ((number.x >> (bit - 1u)) & 1u);
        rest -= select(0u, size, rest >= size);
    }
    return rest;
}

alias Recent = array<u32, HISTORY + 1u>;

fn save(slot: u32, head: u32, recent: ptr<function, Recent>) {
    for (var i = 0u; i < HISTORY; i++) { // unroll
        store_slot((slot * HEADS + head) * HISTORY + i, (*recent)[i + 1u]);
    }
}

fn run(group: u32, thread: u32) {
    let index = group * THREADS + thread;
    if index / HEADS >= step.sequences {
        return;
    }
    let seq = sequence(index / HEADS);
    let head = index % HEADS;
    let slot = (seq.slot * HEADS + head) * HISTORY;
    var ranges = RANGES;
    let range = ranges[head];

    var recent: Recent;
    for (var i = 0u; i < HISTORY; i++) { // unroll
        recent[i + 1u] = select(load_slot(slot + i), BOUNDARY, seq.position == 0u);
    }
    for (var row = seq.first_row; row < seq.first_row + seq.rows; row++) {
        recent[0] = select(MEDIA, token(row), is_token(row, 0u) != 0.0);
        var mixed = times(recent[0], MULTIPLIERS[0]);
        for (var i = 0u; i < HISTORY; i++) { // unroll
            if head >= i * (HEADS / HISTORY) {
                mixed ^= times(recent[i + 1u], MULTIPLIERS[i + 1u]);
            }
        }
        store_row(row * HEADS + head, range.x + modulo(mixed, range.y));
        for (var i = 0u; i < HISTORY; i++) { // unroll
            recent[HISTORY - i] = select(recent[HISTORY - i - 1u], BOUNDARY, recent[0] == BOUNDARY);
        }
        if marked_slot(row) != NO_SLOT {
            save(marked_slot(row), head, &recent);
        }
    }
    save(seq.slot, head, &recent);
}
