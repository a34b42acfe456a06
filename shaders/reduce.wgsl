// Butterfly reductions among neighbouring threads. They use shuffles within SHUFFLE_WIDTH threads,
// and workgroup memory beyond. Every thread of the workgroup must call them together.

#if !WITHIN_SUBGROUPS
var<workgroup> shuffle_buffer: array<vec4f, THREADS>;
#endif

// Returns the `value` of thread `thread ^ mask`.
fn shuffle_xor(value: vec4f, thread: u32, mask: u32) -> vec4f {
#if WITHIN_SUBGROUPS
    return subgroupShuffleXor(value, mask);
#else
#if SUBGROUPS
    if mask < SHUFFLE_WIDTH {
        return subgroupShuffleXor(value, mask);
    }
#endif
    shuffle_buffer[thread] = value;
    workgroupBarrier();
    let other = shuffle_buffer[thread ^ mask];
    workgroupBarrier();
    return other;
#endif
}

// Returns the sum over every `stride`th thread of each group of `size` threads. Both are powers of
// two. The steps are unrolled because a shuffle by a constant is far cheaper than one by a
// variable.
fn reduce_sum(value: vec4f, thread: u32, stride: u32, size: u32) -> vec4f {
    var sum = value;
    for (var i = 0u; i < REDUCE_STEPS; i++) { // unroll
        if stride <= (1u << i) && size > (1u << i) {
            sum += shuffle_xor(sum, thread, 1u << i);
        }
    }
    return sum;
}

fn reduce_max(value: vec4f, thread: u32, size: u32) -> vec4f {
    var maximum = value;
    for (var i = 0u; i < REDUCE_STEPS; i++) { // unroll
        if size > (1u << i) {
            maximum = max(maximum, shuffle_xor(maximum, thread, 1u << i));
        }
    }
    return maximum;
}
