// Butterfly reductions among neighbouring threads: by shuffles as far as a subgroup reaches, and
// through workgroup memory beyond. Every thread of the workgroup must call them together.

var<workgroup> mailboxes: array<vec4f, THREADS>;

// The `value` of thread `thread ^ mask`.
fn exchange(value: vec4f, thread: u32, mask: u32) -> vec4f {
#if SUBGROUPS
    if mask < subgroup_width {
        return subgroupShuffleXor(value, mask);
    }
#endif
    mailboxes[thread] = value;
    workgroupBarrier();
    let other = mailboxes[thread ^ mask];
    workgroupBarrier();
    return other;
}

// Whether a team's first steps are one operation on each whole subgroup.
fn spans_subgroups(stride: u32, size: u32) -> bool {
    return stride == 1u && size >= subgroup_width;
}

// The sum over every `stride`th thread of each team of `size`. Both are powers of two. The steps
// are unrolled because a shuffle by a constant is far cheaper than one by a variable.
fn team_sum(value: vec4f, thread: u32, stride: u32, size: u32) -> vec4f {
    var sum = value;
    var first = stride;
#if SUBGROUPS
    if spans_subgroups(stride, size) {
        sum = subgroupAdd(sum);
        first = subgroup_width;
    }
#endif
    for (var i = 0u; i < TEAM_STEPS; i++) { // unroll
        if first <= (1u << i) && size > (1u << i) {
            sum += exchange(sum, thread, 1u << i);
        }
    }
    return sum;
}

fn team_max(value: vec4f, thread: u32, size: u32) -> vec4f {
    var most = value;
    var first = 1u;
#if SUBGROUPS
    if spans_subgroups(1u, size) {
        most = subgroupMax(most);
        first = subgroup_width;
    }
#endif
    for (var i = 0u; i < TEAM_STEPS; i++) { // unroll
        if first <= (1u << i) && size > (1u << i) {
            most = max(most, exchange(most, thread, 1u << i));
        }
    }
    return most;
}
