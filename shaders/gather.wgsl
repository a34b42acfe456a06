// An embedding lookup. It reads rows from the same strips that a matmul would, so that tied
// embeddings are stored once. A thread emits one pair of values, if its row is in this shard.

// Returns the row of the table to read, counted from the start of the shard.
fn table_row(row: u32) -> u32 {
    return min(source_row(row), ROWS - 1u) - FIRST_STRIP * LANES;
}

fn raw(row: u32, col: u32) -> f32 {
    let at = table_row(row);
    let block = locate_table(at / LANES, at % LANES / 4u, col / 32u);
    let w = decode_table(block, col % 32u / 4u);
    let is_odd = col % 2u == 1u;
    return select(select(w[0], w[1], is_odd), select(w[2], w[3], is_odd), col % 4u >= 2u)[at % 4u];
}

fn run(group: u32, thread: u32) {
    prepare_table(thread);
    let index = group * THREADS + thread;
    let row = index / ROW_PAIRS;
    if row < row_count() && table_row(row) < STRIPS * LANES {
        emit(row, index % ROW_PAIRS);
    }
}
