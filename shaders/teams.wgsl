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

// The sum over every `stride`th thread of each team of `size`. Both are powers of two.
fn team_sum(value: vec4f, thread: u32, stride: u32, size: u32) -> vec4f {
    var sum = value;
    for (var mask = stride; mask < size; mask *= 2u) {
        sum += exchange(sum, thread, mask);
    }
    return sum;
}

fn team_max(value: vec4f, thread: u32, size: u32) -> vec4f {
    var most = value;
    for (var mask = 1u; mask < size; mask *= 2u) {
        most = max(most, exchange(most, thread, mask));
    }
    return most;
}
