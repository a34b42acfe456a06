// Adds up the partial sums of a split-K GEMM in a fixed order, and runs its epilogue. A thread
// takes one token of one pair of quads.

fn run(group: u32, thread: u32) {
    let work = find_work(group / TOKENS * splits());
    let token = group % TOKENS * THREADS_Y + thread / THREADS_X;
    if is_idle(work) || token >= work.job.count {
        return;
    }
    var sums = mat2x4f();
    for (var split = 0u; split < splits(); split++) {
        let at = partial_index(work.group + split, thread % THREADS_X, token);
        sums += mat2x4f(load_partial(at), load_partial(at + 1u));
    }
    tile_epilogue(work, thread % THREADS_X, token, sums);
}
