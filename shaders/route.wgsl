// The MoE router: chooses the TOP_K highest-scoring of EXPERTS experts. A workgroup takes one
// token's row of logits.
//
// There is no sort and no chain of TOP_K reductions: each expert counts those that precede it, and
// that rank is its index in the result. Scores are compared as integers, so that even NaNs get
// distinct ranks and every index is filled.

const EXCLUDED = 0u;

var<workgroup> keys: array<u32, EXPERTS>;
var<workgroup> chosen_gates: array<f32, TOP_K>;

// Maps a score to an integer that sorts in the same order, and above EXCLUDED.
fn to_key(score: f32) -> u32 {
    let bits = bitcast<u32>(score);
    return max(select(bits | 0x80000000u, ~bits, bits >= 0x80000000u), EXCLUDED + 1u);
}

fn precedes(key: u32, index: u32, other_key: u32, other_index: u32) -> u32 {
    return u32(key > other_key || (key == other_key && index < other_index));
}

#if GROUPED
const GROUP = EXPERTS / GROUPS;

var<workgroup> group_keys: array<u32, GROUPS>;

fn to_score(key: u32) -> f32 {
    return bitcast<f32>(select(~key, key & 0x7fffffffu, key >= 0x80000000u));
}

fn keep_top_groups(thread: u32) {
    for (var group = thread; group < GROUPS; group += THREADS) {
        var top2 = vec2u();
        for (var i = 0u; i < GROUP; i++) {
            let key = keys[group * GROUP + i];
            top2 = vec2u(max(top2.x, key), max(top2.y, min(top2.x, key)));
        }
        group_keys[group] =
            to_key(to_score(top2.x) + select(0.0, to_score(top2.y), GROUP_TOP_K == 2u));
    }
    workgroupBarrier();
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        var rank = 0u;
        for (var other = 0u; other < GROUPS; other++) {
            rank += precedes(group_keys[other], other, group_keys[expert / GROUP], expert / GROUP);
        }
        if rank >= TOP_GROUPS {
            keys[expert] = EXCLUDED;
        }
    }
    workgroupBarrier();
}
#endif

#if JOINS
// Finishes the router's matmul from the partial sums of gemv.wgsl. Each split has a vector with its
// sum of squares, and then its sums. No thread reads a logit that another has written.
fn join_logits(row: u32, thread: u32) {
    const SPLIT_LEN = 4u * (ROUTER_QUADS + 1u);
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        var sums = vec2f();
        for (var split = 0u; split < SPLITS; split++) { // unroll
            let at = (row * SPLITS + split) * SPLIT_LEN;
            sums += vec2f(load_split(at + 4u + expert), load_split(at));
        }
#if LATE_NORM
        sums.x *= inverseSqrt(sums.y / f32(NORM_WIDTH) + EPS);
#endif
        write(row, expert, mapped(row, expert, sums.x, 0.0));
    }
}
#endif

// Returns the maximum logit of a row, and the denominator of its softmax.
fn softmax_terms(row: u32, thread: u32) -> vec2f {
#if SOFTMAX
    var max_logit = -3e38;
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        max_logit = max(max_logit, logit(row, expert));
    }
    max_logit = reduce_max(vec4f(max_logit), thread, THREADS).x;
    var total = 0.0;
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        total += exp(logit(row, expert) - max_logit);
    }
    return vec2f(max_logit, reduce_sum(vec4f(total), thread, 1u, THREADS).x);
#else
    return vec2f();
#endif
}

fn gate(row: u32, expert: u32, terms: vec2f) -> f32 {
#if SOFTMAX
    return exp(logit(row, expert) - terms.x) / terms.y;
#elif SQRT_SOFTPLUS
    return sqrt(softplus(logit(row, expert)));
#else
    return sigmoid(logit(row, expert));
#endif
}

fn run(row: u32, thread: u32) {
    if row >= row_count() {
        return;
    }
#if JOINS
    if row_count() <= JOINED_ROWS {
        join_logits(row, thread);
    }
#endif
    let terms = softmax_terms(row, thread);
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        keys[expert] = to_key(gate(row, expert, terms) + bias(expert));
    }
    workgroupBarrier();
#if GROUPED
    keep_top_groups(thread);
#endif

    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        let key = keys[expert];
        var rank = 0u;
        for (var other = 0u; other < EXPERTS; other++) {
            rank += precedes(keys[other], other, key, expert);
        }
        if rank < TOP_K {
            store_expert(row * TOP_K + rank, expert);
            chosen_gates[rank] = gate(row, expert, terms);
        }
    }
    workgroupBarrier();

    if thread < TOP_K {
        var weight = chosen_gates[thread];
#if NORMALIZE
        var total = 0.0;
        for (var rank = 0u; rank < TOP_K; rank++) {
            total += chosen_gates[rank];
        }
        weight /= max(total, 1e-20);
#endif
        store_weight(row * TOP_K + thread, weight);
    }
}
