// gemm.wgsl with packed dot products: the weights' levels meet the bytes that stage.wgsl made, and
// the scales of both apply once to each of a block's RUNS runs.

// Indexed by four, or by run, and then by thread across.
var<workgroup> tile_a: array<vec4u, 8u * ACROSS>;
var<workgroup> tile_b: array<vec4u, 8u * ACROSS>;
var<workgroup> tile_scales: array<array<Scales, 2>, RUNS * ACROSS>;
// Three vectors a token, as stage.wgsl has them.
var<workgroup> tile_x: array<vec4u, 3u * TILE_TOKENS>;

fn run(group: u32, thread: u32) {
    let work = find_work(group);
    if is_idle(work) {
        return;
    }
    let across = thread % ACROSS;
    let down = thread / ACROSS;

    // Threads past the end of `tile_x` repeat its last vector.
    var sources: array<u32, COPIES>;
    for (var i = 0u; i < COPIES; i++) { // unroll
        let at = min(thread + i * THREADS, 3u * TILE_TOKENS - 1u);
        sources[i] = 3u * BLOCKS * staged_row(work.job, at / 3u) + at % 3u;
    }

    var sums = array<mat2x4f, TOKENS>();
    for (var block = work.first_block; block < work.end_block; block++) {
        let pair = decode_pair(work.tile, across, work.job.matrix, block, down);
        var xs: array<vec4u, COPIES>;
        for (var i = 0u; i < COPIES; i++) { // unroll
            xs[i] = staged(sources[i] + 3u * block);
        }
        workgroupBarrier();
        tile_a[thread] = pair[0].levels;
        tile_b[thread] = pair[1].levels;
        if down % RUN_FOURS == 0u {
            tile_scales[down / RUN_FOURS * ACROSS + across] = array(pair[0].by, pair[1].by);
        }
        for (var i = 0u; i < COPIES; i++) { // unroll
            if thread + i * THREADS < 3u * TILE_TOKENS {
                tile_x[thread + i * THREADS] = xs[i];
            }
        }
        workgroupBarrier();

        for (var part = 0u; part < RUNS; part++) {
            let by = tile_scales[part * ACROSS + across];
            var a: array<vec4u, RUN_FOURS>;
            var b: array<vec4u, RUN_FOURS>;
            for (var four = 0u; four < RUN_FOURS; four++) { // unroll
                a[four] = tile_a[(part * RUN_FOURS + four) * ACROSS + across];
                b[four] = tile_b[(part * RUN_FOURS + four) * ACROSS + across];
            }
            for (var i = 0u; i < TOKENS; i++) { // unroll
                let at = 3u * (down + DOWN * i);
                var dot_a = vec4i();
                var dot_b = vec4i();
                for (var four = 0u; four < RUN_FOURS; four++) { // unroll
                    let x = tile_x[at + part + four / 4u][four % 4u];
                    dot_a = accumulate(dot_a, a[four], x);
                    dot_b = accumulate(dot_b, b[four], x);
                }
                let about = bitcast<vec4f>(tile_x[at + 2u]);
                let half_sum = select(about.x, about.y, part == 1u);
                let x_sum = select(half_sum, about.x + about.y, RUNS == 1u);
                sums[i][0] += about.z * weigh(dot_a, x_sum, by[0]);
                sums[i][1] += about.z * weigh(dot_b, x_sum, by[1]);
            }
        }
    }
    deliver_all(work, across, down, sums);
}
