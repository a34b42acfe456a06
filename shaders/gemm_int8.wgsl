// gemm.wgsl with packed int8 dot products. The weights' levels are multiplied by the activations
// that stage.wgsl quantised. A block is RUNS runs of columns that share their scales, and the
// scales of both operands are applied once for each run.

// The weight tiles are indexed by `col4` and the scales by run, then both by `tx`.
var<workgroup> tile_a: array<vec4u, 8u * THREADS_X>;
var<workgroup> tile_b: array<vec4u, 8u * THREADS_X>;
var<workgroup> tile_scales: array<array<Scales, 2>, RUNS * THREADS_X>;
// Each token has three vectors, in the layout of stage.wgsl.
var<workgroup> tile_x: array<vec4u, 3u * TILE_TOKENS>;

fn run(group: u32, thread: u32) {
    let work = find_work(group);
    if is_idle(work) {
        return;
    }
    let tx = thread % THREADS_X;
    let ty = thread / THREADS_X;

    // Threads past the end of `tile_x` repeat its last vector.
    var sources: array<u32, COPIES>;
    for (var i = 0u; i < COPIES; i++) { // unroll
        let at = min(thread + i * THREADS, 3u * TILE_TOKENS - 1u);
        sources[i] = 3u * BLOCKS * staged_row(work.job, at / 3u) + at % 3u;
    }

    var sums: array<mat2x4f, TOKENS>;
    for (var block = work.first_block; block < work.end_block; block++) {
        let pair = decode_pair(work.tile, tx, work.job.matrix, block, ty);
        var xs = array<vec4u, COPIES>();
        for (var i = 0u; i < COPIES; i++) { // unroll
            xs[i] = staged(sources[i] + 3u * block);
        }
        workgroupBarrier();
        tile_a[thread] = pair[0].levels;
        tile_b[thread] = pair[1].levels;
        if ty % RUN_VECS == 0u {
            tile_scales[ty / RUN_VECS * THREADS_X + tx] = array(pair[0].factors, pair[1].factors);
        }
        for (var i = 0u; i < COPIES; i++) { // unroll
            if thread + i * THREADS < 3u * TILE_TOKENS {
                tile_x[thread + i * THREADS] = xs[i];
            }
        }
        workgroupBarrier();

        for (var part = 0u; part < RUNS; part++) {
            let factors = tile_scales[part * THREADS_X + tx];
            var a = array<vec4u, RUN_VECS>();
            var b = array<vec4u, RUN_VECS>();
            for (var col4 = 0u; col4 < RUN_VECS; col4++) { // unroll
                a[col4] = tile_a[(part * RUN_VECS + col4) * THREADS_X + tx];
                b[col4] = tile_b[(part * RUN_VECS + col4) * THREADS_X + tx];
            }
            for (var i = 0u; i < TOKENS; i++) { // unroll
                let at = 3u * (ty + THREADS_Y * i);
                var dot_a = vec4i();
                var dot_b = vec4i();
                for (var col4 = 0u; col4 < RUN_VECS; col4++) { // unroll
                    let x = tile_x[at + part + col4 / 4u][col4 % 4u];
                    dot_a = accumulate(dot_a, a[col4], x);
                    dot_b = accumulate(dot_b, b[col4], x);
                }
                let header = bitcast<vec4f>(tile_x[at + 2u]);
                let half_sum = select(header.x, header.y, part == 1u);
                let x_sum = select(half_sum, header.x + header.y, RUNS == 1u);
                sums[i][0] += header.z * apply_scales(dot_a, x_sum, factors[0]);
                sums[i][1] += header.z * apply_scales(dot_b, x_sum, factors[1]);
            }
        }
    }
    store_all_sums(work, tx, ty, sums);
}
