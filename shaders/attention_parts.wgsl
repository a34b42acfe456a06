// The partial results that attention writes and attention_merge.wgsl reads. One is a vector with a
// reference score and the softmax denominator relative to it, then the weighted sums of values.

const VALUE_QUADS = (VALUE_DIM + 3u) / 4u;

// These two must agree with `Parts` in src/gpu/lower/attention.rs.
fn splits() -> u32 {
    return min(step.splits, MAX_SPLITS);
}

fn is_merged() -> bool {
    return splits() * SHARDS > 1u || step.tokens <= ROUNDED_ROWS;
}

fn partial_index(query: u32, part: u32) -> u32 {
    return (query * splits() * SHARDS + part) * (VALUE_QUADS + 1u);
}

fn write_quad(row: u32, head: u32, col4: u32, values: vec4f) {
    for (var i = 0u; i < 4u; i++) { // unroll
        if VALUE_DIM % 4u == 0u || 4u * col4 + i < VALUE_DIM {
            write(row, head * VALUE_DIM + 4u * col4 + i, values[i]);
        }
    }
}
