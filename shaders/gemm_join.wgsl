// Adds up the parts of a GEMM that was split, in order, and runs its epilogue. A thread takes one
// token of one pair of quads.

fn run(group: u32, thread: u32) {
    let work = find_work(group / TOKENS * splits());
    let token = group % TOKENS * DOWN + thread / ACROSS;
    if is_idle(work) || token >= work.job.count {
        return;
    }
    var sums = mat2x4f();
    for (var split = 0u; split < splits(); split++) {
        let at = part_index(work.group + split, thread % ACROSS, token);
        sums += mat2x4f(load_part(at), load_part(at + 1u));
    }
    conclude(work, thread % ACROSS, token, sums);
}
