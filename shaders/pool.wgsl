// Pooling over blocks of BLOCK positions, as an online softmax of each column. A thread takes one
// of the WIDTH columns of the result, through all of a sequence's tokens.
//
// A running pool is the maximum gate, the sum of the weights and the weighted sum. A state slot has
// one for each of the input's COLUMNS. With OVERLAPS, the first WIDTH of those gather the start of
// the next block's pool.

const EMPTY = vec3f(-1e30, 0.0, 0.0);

fn restore(seq: Sequence, col: u32) -> vec3f {
    let at = 3u * (seq.slot * COLUMNS + col);
    let pool = vec3f(load_slot(at), load_slot(at + 1u), load_slot(at + 2u));
    return select(pool, EMPTY, seq.position == 0u);
}

fn save(slot: u32, col: u32, own: vec3f, next: vec3f) {
    for (var i = 0u; i < 3u; i++) { // unroll
        store_slot(3u * (slot * COLUMNS + COLUMNS - WIDTH + col) + i, own[i]);
#if OVERLAPS
        store_slot(3u * (slot * COLUMNS + col) + i, next[i]);
#endif
    }
}

fn added(pool: vec3f, row: u32, place: u32, col: u32) -> vec3f {
    let score = gate(row, col) + bias(place * COLUMNS + col);
    let most = max(pool.x, score);
    return vec3f(most, pool.yz * exp(pool.x - most) + exp(score - most) * vec2f(1.0, x(row, col)));
}

fn run(group: u32, thread: u32) {
    let index = group * THREADS + thread;
    if index / WIDTH >= step.sequences {
        return;
    }
    let seq = sequence(index / WIDTH);
    let col = index % WIDTH;
    var own = restore(seq, COLUMNS - WIDTH + col);
    var next = EMPTY;
#if OVERLAPS
    next = restore(seq, col);
#endif
    for (var token = 0u; token < seq.rows; token++) {
        let row = seq.first_row + token;
        let place = (seq.position + token) % BLOCK;
        if place == 0u {
            own = next;
            next = EMPTY;
        }
#if OVERLAPS
        next = added(next, row, place, col);
#endif
        own = added(own, row, place, COLUMNS - WIDTH + col);
        write(row, col, own.z / own.y);
        if marked_slot(row) != NO_SLOT {
            save(marked_slot(row), col, own, next);
        }
    }
    save(seq.slot, col, own, next);
}
