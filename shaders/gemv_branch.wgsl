// One thread's share of a branch, for gemv.wgsl. The gate and up weights are multiplied one after
// the other, which halves the registers needed. `blocks` holds the first block and the end.

fn multiply(unit: u32, job: Job, blocks: vec2u, thread: u32) {
    store_partial_sums(0u, product_a(unit, job, blocks, thread % JOB_THREADS, true), thread);
#if GATED
    store_partial_sums(1u, product_b(unit, job, blocks, thread % JOB_THREADS, false), thread);
#endif
}
