// Writes rows to a quantised KV cache. This is a kernel of its own because a block's scale depends
// on values that other kernels spread over several threads. A thread takes a chunk of eight values,
// four threads share a scale, and eight share a word of scales.

fn block_scale(x: mat2x4f, thread: u32) -> f32 {
    let high = max(x[0], x[1]);
    let low = -min(x[0], x[1]);
    let all = reduce_max(max(vec4f(high.xy, low.xy), vec4f(high.zw, low.zw)), thread, 4u);
    let ends = max(all.xz, all.yw);
#if FITS
    // The extreme is tried as each of the codes EXTREMES, and the best least-squares fit is taken.
    let extreme = select(-ends.y, ends.x, ends.x >= ends.y);
    let inverses = select(EXTREMES / extreme, vec4f(), extreme == 0.0);
    var products = vec4f();
    var squares = vec4f();
    for (var i = 0u; i < 8u; i++) { // unroll
        let codes = round(clamp(x[i / 4u][i % 4u] * inverses, vec4f(-8.0), vec4f(7.0)));
        products += x[i / 4u][i % 4u] * codes;
        squares += codes * codes;
    }
    products = reduce_sum(products, thread, 1u, 4u);
    let scales = products / max(reduce_sum(squares, thread, 1u, 4u), vec4f(1.0));
    let explained = products * scales;
    let pair = select(scales.xy, scales.zw, explained.zw > explained.xy);
    let most = max(explained.xy, explained.zw);
    return select(pair.x, pair.y, most.y > most.x);
#else
    return max(ends.x, ends.y) / 127.0;
#endif
}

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
    let scale = unpack_scales(pack_scales(vec2f(block_scale(x, thread)))).x;
    let neighbour = shuffle_xor(vec4f(scale), thread, 4u).x;
    if has_values {
        write_cache(row, head, chunk, x, vec2f(scale, neighbour));
    }
}
