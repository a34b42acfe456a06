// Merges the partial results that attention.wgsl wrote for each query. A partial result is the
// maximum score, the softmax denominator relative to that score, and VALUE_DIM weighted sums of
// values. A thread computes one value of the output.

fn run(group: u32, thread: u32) {
    const PARTIAL_LEN = VALUE_DIM + 2u;
    let index = group * THREADS + thread;
    let query = index / VALUE_DIM;
    if query >= step.tokens * HEADS {
        return;
    }
    let parts = step.splits * SHARDS;
    let first = query * parts * PARTIAL_LEN;

    var max_score = load_partial(first);
    for (var part = 1u; part < parts; part++) {
        max_score = max(max_score, load_partial(first + part * PARTIAL_LEN));
    }
    var total = 0.0;
    var acc = 0.0;
    for (var part = 0u; part < parts; part++) {
        let at = first + part * PARTIAL_LEN;
        let weight = exp(load_partial(at) - max_score);
        total += weight * load_partial(at + 1u);
        acc += weight * load_partial(at + 2u + index % VALUE_DIM);
    }
    write(query / HEADS, index % (HEADS * VALUE_DIM), acc / total);
}
