// The microbenchmarks that measure a device's peak rates. FILLS fills a buffer with noise, which
// defeats memory compression, and READS reads it, VECTORS vectors to a thread. The third variant
// only multiplies and adds in registers.

fn run(group: u32, thread: u32) {
    let first = group * THREADS * VECTORS + thread;
#if FILLS
    for (var i = 0u; i < VECTORS; i++) {
        let seed = (4u * (first + i * THREADS) + vec4u(1u, 2u, 3u, 4u)) * 0x9e3779b1u;
        data[first + i * THREADS] = seed ^ (seed >> vec4u(15u));
    }
#elif READS
    var all = vec4u();
    for (var i = 0u; i < VECTORS; i++) { // unroll
        all += data[first + i * THREADS];
    }
    // This is never true, but it keeps the compiler from removing the loads.
    if (all.x | all.y | all.z | all.w) == step.serial {
        data[first] = all;
    }
#else
    let factor = vec4f(bitcast<f32>(step.serial));
    var sums: array<vec4f, 8>;
    for (var i = 0u; i < 8u; i++) { // unroll
        sums[i] = vec4f(vec4u(thread + i) + vec4u(0u, 8u, 16u, 24u));
    }
    for (var iteration = 0u; iteration < ITERATIONS; iteration++) {
        for (var i = 0u; i < 32u; i++) { // unroll
            sums[i % 8u] = fma(sums[i % 8u], factor, factor);
        }
    }
    var all = vec4f();
    for (var i = 0u; i < 8u; i++) { // unroll
        all += sums[i];
    }
    if all.x + all.y + all.z + all.w == 1.0 {
        data[first] = bitcast<vec4u>(all);
    }
#endif
}
