// Mamba 2's scan and the gated delta rule.
//
// Each column of a head's state changes by itself, and gives one number of the result. A team of
// TEAM threads keeps a column in registers, HELD quads to a thread, through all of a sequence's
// tokens. A slot has the first quad of every thread, then the second, and so on.

alias Share = array<vec4f, HELD>;

const COLUMNS = HEADS * VALUE_DIM;
const SEQUENCE_GROUPS = (COLUMNS * TEAM + THREADS - 1u) / THREADS;

fn key_head(head: u32) -> u32 {
#if CYCLIC
    return head % KEY_HEADS;
#else
    return head / (HEADS / KEY_HEADS);
#endif
}

// Takes in one token, and returns the column's number of the result.
fn advance(state: ptr<function, Share>, row: u32, column: u32, thread: u32) -> f32 {
    let head = column / VALUE_DIM;
    let v = value(row, column);
    var k: Share;
    var q: Share;
    for (var i = 0u; i < HELD; i++) { // unroll
        k[i] = read_keys(row, key_head(head), thread % TEAM + i * TEAM);
        q[i] = read_queries(row, key_head(head), thread % TEAM + i * TEAM);
    }
#if DELTA
    var dots = vec3f();
    for (var i = 0u; i < HELD; i++) { // unroll
        dots += vec3f(dot(k[i], k[i]), dot(q[i], q[i]), dot((*state)[i], k[i]));
    }
    dots = team_sum(vec4f(dots, 0.0), thread, 1u, TEAM).xyz;
    let to_unit = inverseSqrt(dots.xy + EPS);
    let kept = exp(decay(row, head));
    let added = beta(row, head) * (v - kept * dots.z * to_unit.x) * to_unit.x;
#else
    let kept = exp(dt(row, head) * rate(head));
    let added = dt(row, head) * v;
#endif
    var y = 0.0;
    for (var i = 0u; i < HELD; i++) { // unroll
        (*state)[i] = kept * (*state)[i] + added * k[i];
        y += dot((*state)[i], q[i]);
    }
    y = team_sum(vec4f(y), thread, 1u, TEAM).x;
#if DELTA
    return y * to_unit.y * inverseSqrt(f32(KEY_DIM));
#else
    return y + skip(head) * v;
#endif
}

fn run(group: u32, thread: u32) {
    if group / SEQUENCE_GROUPS >= step.sequences {
        return;
    }
    let own = sequence(group / SEQUENCE_GROUPS);
    let index = group % SEQUENCE_GROUPS * THREADS + thread;
    // A team without a column still has to reach the barriers.
    let has_column = index < COLUMNS * TEAM;
    let column = min(index / TEAM, COLUMNS - 1u);
    let slot = own.slot * HELD * COLUMNS * TEAM + index;

    var state = Share();
    if has_column && own.position > 0u {
        for (var i = 0u; i < HELD; i++) { // unroll
            state[i] = load_slot(slot + i * COLUMNS * TEAM);
        }
    }
    for (var row = own.first_row; row < own.first_row + own.rows; row++) {
        let y = advance(&state, row, column, thread);
        if has_column && thread % TEAM == 0u {
            write(row, column, y);
        }
    }
    if has_column {
        for (var i = 0u; i < HELD; i++) { // unroll
            store_slot(slot + i * COLUMNS * TEAM, state[i]);
        }
    }
}
