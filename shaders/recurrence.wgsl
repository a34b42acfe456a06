// Mamba 2's selective scan and, with DELTA, the gated delta rule. With DECAYS_BY_ROW they are
// Mamba 1's scan and Kimi's delta attention, in which each row of a state has a decay of its own.
//
// Each column of a head's state evolves independently, and gives one value of the result. A
// reduction group of REDUCE_WIDTH threads keeps a column in registers, THREAD_QUADS quads to a
// thread, through all of a sequence's tokens. A state slot holds the first quad of every thread,
// then the second, and so on.

alias StateSlice = array<vec4f, THREAD_QUADS>;

const COLUMNS = HEADS * VALUE_DIM;
const SEQUENCE_GROUPS = (COLUMNS * REDUCE_WIDTH + THREADS - 1u) / THREADS;

fn key_head(head: u32) -> u32 {
#if CYCLIC
    return head % KEY_HEADS;
#else
    return head / (HEADS / KEY_HEADS);
#endif
}

#if DECAYS_BY_ROW
// Returns the logarithms of the decays of four rows of a head's state.
fn log_decays(row: u32, head: u32, quad: u32) -> vec4f {
#if DELTA
    return read_decays(row, head, quad);
#else
    let at = head * KEY_DIM + min(4u * quad + vec4u(0u, 1u, 2u, 3u), vec4u(KEY_DIM - 1u));
    return dt(row, head) * vec4f(rate(at.x), rate(at.y), rate(at.z), rate(at.w));
#endif
}
#endif

// Updates the state with one token, and returns the column's output.
fn advance(state: ptr<function, StateSlice>, row: u32, column: u32, thread: u32) -> f32 {
    let head = column / VALUE_DIM;
    let v = value(row, column);
    var k: StateSlice;
    var q: StateSlice;
    for (var i = 0u; i < THREAD_QUADS; i++) { // unroll
        k[i] = read_keys(row, key_head(head), thread % REDUCE_WIDTH + i * REDUCE_WIDTH);
        q[i] = read_queries(row, key_head(head), thread % REDUCE_WIDTH + i * REDUCE_WIDTH);
    }
#if DECAYS_BY_ROW
    for (var i = 0u; i < THREAD_QUADS; i++) { // unroll
        (*state)[i] *= exp(log_decays(row, head, thread % REDUCE_WIDTH + i * REDUCE_WIDTH));
    }
    let retention = 1.0;
#elif DELTA
    let retention = exp(decay(row, head));
#else
    let retention = exp(dt(row, head) * rate(head));
#endif
#if DELTA
    var dots = vec3f();
    for (var i = 0u; i < THREAD_QUADS; i++) { // unroll
        dots += vec3f(dot(k[i], k[i]), dot(q[i], q[i]), dot((*state)[i], k[i]));
    }
    dots = reduce_sum(vec4f(dots, 0.0), thread, 1u, REDUCE_WIDTH).xyz;
    let inverse_norms = inverseSqrt(dots.xy + EPS);
    let update = beta(row, head) * (v - retention * dots.z * inverse_norms.x) * inverse_norms.x;
#else
    let update = dt(row, head) * v;
#endif
    var y = 0.0;
    for (var i = 0u; i < THREAD_QUADS; i++) { // unroll
        (*state)[i] = retention * (*state)[i] + update * k[i];
        y += dot((*state)[i], q[i]);
    }
    y = reduce_sum(vec4f(y), thread, 1u, REDUCE_WIDTH).x;
#if DELTA
    return y * inverse_norms.y * inverseSqrt(f32(KEY_DIM));
#else
    return y + skip(head) * v;
#endif
}

// Returns where a thread's quad is in a slot. `index` counts the threads of one sequence.
fn place(slot: u32, index: u32, quad: u32) -> u32 {
    return (slot * THREAD_QUADS + quad) * COLUMNS * REDUCE_WIDTH + index;
}

fn save(slot: u32, index: u32, state: ptr<function, StateSlice>) {
    for (var i = 0u; i < THREAD_QUADS; i++) { // unroll
        store_slot(place(slot, index, i), (*state)[i]);
    }
}

fn run(group: u32, thread: u32) {
    if group / SEQUENCE_GROUPS >= step.sequences {
        return;
    }
    let seq = sequence(group / SEQUENCE_GROUPS);
    let index = group % SEQUENCE_GROUPS * THREADS + thread;
    // Threads past the last column must still reach the barriers.
    let has_column = index < COLUMNS * REDUCE_WIDTH;
    let column = min(index / REDUCE_WIDTH, COLUMNS - 1u);

    var state: StateSlice;
    if has_column && seq.position > 0u {
        for (var i = 0u; i < THREAD_QUADS; i++) { // unroll
            state[i] = load_slot(place(seq.slot, index, i));
        }
    }
    for (var row = seq.first_row; row < seq.first_row + seq.rows; row++) {
        let mark = marked_slot(row);
        let y = advance(&state, row, column, thread);
        if has_column && thread % REDUCE_WIDTH == 0u {
            write(row, column, y);
        }
        if has_column && mark != NO_SLOT {
            save(mark, index, &state);
        }
    }
    if has_column {
        save(seq.slot, index, &state);
    }
}
