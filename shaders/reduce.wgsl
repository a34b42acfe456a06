// Butterfly reductions among neighbouring threads. They use shuffles within a subgroup, and
// workgroup memory across subgroups. Every thread of the workgroup must call them together.

var<workgroup> shuffle_buffer: array<vec4f, THREADS>;

// Returns the `value` of thread `thread ^ mask`.
fn shuffle_xor(value: vec4f, thread: u32, mask: u32) -> vec4f {
#if SUBGROUPS
    if mask < subgroup_width {
        return subgroupShuffleXor(value, mask);
    }
#endif
    shuffle_buffer[thread] = value;
    workgroupBarrier();
    let other = shuffle_buffer[thread ^ mask];
    workgroupBarrier();
    return other;
}

// Returns whether the first steps of a reduction can be one operation on each whole subgroup.
fn spans_subgroups(stride: u32, size: u32) -> bool {
    return stride == 1u && size >= subgroup_width;
}

// Returns the sum over every `stride`th thread of each group of `size` threads. Both are powers of
// two. The steps are unrolled because a shuffle by a constant is far cheaper than one by a
// variable.
fn reduce_sum(value: vec4f, thread: u32, stride: u32, size: u32) -> vec4f {
    var sum = value;
    var first = stride;
#if SUBGROUPS
    if spans_subgroups(stride, size) {
        sum = subgroupAdd(sum);
        first = subgroup_width;
    }
#endif
    for (var i = 0u; i < LOG2_THREADS; i++) { // unroll
        if first <= (1u << i) && size > (1u << i) {
            sum += shuffle_xor(sum, thread, 1u << i);
        }
    }
    return sum;
}

fn reduce_max(value: vec4f, thread: u32, size: u32) -> vec4f {
    var maximum = value;
    var first = 1u;
#if SUBGROUPS
    if spans_subgroups(1u, size) {
        maximum = subgroupMax(maximum);
        first = subgroup_width;
    }
#endif
    for (var i = 0u; i < LOG2_THREADS; i++) { // unroll
        if first <= (1u << i) && size > (1u << i) {
            maximum = max(maximum, shuffle_xor(maximum, thread, 1u << i));
        }
    }
    return maximum;
}
