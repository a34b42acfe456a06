// Runs rounding.wgsl on activations that the kernel which computed them did not round. A thread
// takes a quad of one of a row's HEADS heads, which is BLOCKS blocks long.

fn run(group: u32, thread: u32) {
    const HEAD_GROUPS = (8u * BLOCKS + THREADS - 1u) / THREADS;
    let head = group / HEAD_GROUPS;
    if head >= row_count() * HEADS {
        return;
    }
    let own = group % HEAD_GROUPS * THREADS + thread;
    let col4 = min(own, 8u * BLOCKS - 1u);
    let x = read_x(head / HEADS, head % HEADS, col4);
#if EARLY_NORM
    let row_moments = moments(head, 0u, thread);
    let y = (x - row_moments.x) * row_moments.y * gain(col4) + bias(col4);
    round_quad(8u * BLOCKS * head + col4, y, vec4f(1.0), own == col4);
#else
    round_quad(8u * BLOCKS * head + col4, x, gain(col4), own == col4);
#endif
}
