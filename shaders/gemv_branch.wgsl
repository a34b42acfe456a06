// One thread's share of a branch, for gemv.wgsl. The gate and up weights are multiplied one after
// the other, which halves the registers needed.

fn multiply(unit: u32, job: Job, thread: u32) {
    store_partial_sums(0u, product_a(unit, job, thread, true), job, thread);
#if GATED
    store_partial_sums(1u, product_b(unit, job, thread, false), job, thread);
#endif
}
