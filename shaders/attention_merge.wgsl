// Joins the parts that attention.wgsl left for each query. A part is its highest score, its sum of
// odds relative to that score, and VALUE_DIM sums of values. A thread makes one number.

fn run(group: u32, thread: u32) {
    const PART = VALUE_DIM + 2u;
    let index = group * THREADS + thread;
    let query = index / VALUE_DIM;
    if query >= step.tokens * HEADS {
        return;
    }
    let parts = step.splits * SHARDS;
    let first = query * parts * PART;

    var peak = load_part(first);
    for (var part = 1u; part < parts; part++) {
        peak = max(peak, load_part(first + part * PART));
    }
    var total = 0.0;
    var mixed = 0.0;
    for (var part = 0u; part < parts; part++) {
        let at = first + part * PART;
        let weight = exp(load_part(at) - peak);
        total += weight * load_part(at + 1u);
        mixed += weight * load_part(at + 2u + index % VALUE_DIM);
    }
    write(query / HEADS, index % (HEADS * VALUE_DIM), mixed / total);
}
