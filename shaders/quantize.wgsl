// Writes rows to a quantised KV cache. This is a kernel of its own because a block's scale depends
// on values that other kernels spread over several threads. A thread takes a chunk of eight values,
// four threads share a scale, and eight share a word of scales.

fn run(group: u32, thread: u32) {
    const HEAD_THREADS = 8u * SCALE_WORDS_cache;
    let index = group * THREADS + thread;
    let chunk = index % HEAD_THREADS;
    let head = index / HEAD_THREADS % HEADS_cache;
    let row = index / HEAD_THREADS / HEADS_cache;

    // A thread without values must still reach the barriers.
    let has_values = row < row_count() && chunk < CHUNKS_cache;
    var x = mat2x4f();
    for (var i = 0u; i < 8u; i++) { // unroll
        if has_values && 8u * chunk + i < DIM_cache {
            x[i / 4u][i % 4u] = with_epilogue(row, head * DIM_cache + 8u * chunk + i);
        }
    }
    let high = max(x[0], x[1]);
    let low = -min(x[0], x[1]);
    let own = max(vec4f(high.xy, low.xy), vec4f(high.zw, low.zw));
    let all = reduce_max(own, thread, 4u);
    let scale = scale_of_cache(max(all.x, all.y), max(all.z, all.w));
    let neighbour = shuffle_xor(vec4f(scale), thread, 4u).x;
    if has_values {
        write_cache(row, head, chunk, x, vec2f(scale, neighbour));
    }
}
