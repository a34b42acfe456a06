// The mean and the inverse standard deviation of GROUP values of `x`, computed by a reduction group
// of REDUCE_WIDTH threads. The variance takes a second pass, since the one-pass formula suffers
// cancellation when the mean is large.

fn moments(row: u32, group: u32, thread: u32) -> vec2f {
    var mean = 0.0;
#if LAYER_NORM
    var sums = vec4f();
    for (var quad = thread % REDUCE_WIDTH; 4u * quad < GROUP; quad += REDUCE_WIDTH) {
        sums += read_x(row, group, quad);
    }
    mean = reduce_sum(vec4f(dot(sums, vec4f(1.0))), thread, 1u, REDUCE_WIDTH).x / f32(GROUP);
#endif
    var squares = 0.0;
    for (var quad = thread % REDUCE_WIDTH; 4u * quad < GROUP; quad += REDUCE_WIDTH) {
        let is_inside = 4u * quad + vec4u(0u, 1u, 2u, 3u) < vec4u(GROUP);
        let x = select(vec4f(), read_x(row, group, quad) - mean, is_inside);
        squares += dot(x, x);
    }
    let variance = reduce_sum(vec4f(squares), thread, 1u, REDUCE_WIDTH).x / f32(GROUP);
    return vec2f(mean, inverseSqrt(variance + EPS));
}
