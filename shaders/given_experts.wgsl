// The MoE router for experts that something else has chosen. A thread weighs those of one token.

// The bound is checked on the integer, which holds whatever a driver makes of a NaN.
fn expert(row: u32, rank: u32) -> u32 {
    return min(u32(max(given(row, rank), 0.0)), EXPERTS - 1u);
}

fn gate(row: u32, rank: u32) -> f32 {
#if SIGMOID
    return sigmoid(logit(row, expert(row, rank)));
#else
    return sqrt(softplus(logit(row, expert(row, rank))));
#endif
}

fn run(group: u32, thread: u32) {
    let row = group * THREADS + thread;
    if row >= row_count() {
        return;
    }
#if NORMALIZE
    var total = 0.0;
    for (var rank = 0u; rank < TOP_K; rank++) {
        total += gate(row, rank);
    }
#else
    let total = 1.0;
#endif
    for (var rank = 0u; rank < TOP_K; rank++) {
        store_expert(row * TOP_K + rank, expert(row, rank));
        store_weight(row * TOP_K + rank, gate(row, rank) / max(total, 1e-20));
    }
}
