// The elementwise kernel: maps, RoPE, KV cache writes, slices and sums of a few rows. `raw` is
// generated for the operation, and a thread emits one pair of neighbouring values.

fn run(group: u32, thread: u32) {
    let index = group * THREADS + thread;
    if index / ROW_PAIRS < row_count() {
        emit(index / ROW_PAIRS, index % ROW_PAIRS);
    }
}
