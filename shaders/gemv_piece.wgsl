// One thread's share of a piece, for gemv.wgsl. Twins take turns, which halves the registers.

fn multiply(unit: u32, job: Job, thread: u32) {
    leave(0u, product_a(unit, job, thread, true), job, thread);
#if TWIN
    leave(1u, product_b(unit, job, thread, false), job, thread);
#endif
}
