// GEMM: weight matrices times many rows of activations, in the tiles of tiles.wgsl.
//
// For each block of 32 columns, a workgroup dequantises the weights and copies the activations into
// workgroup memory, as f16 if HALF is set. Each thread then multiplies a pair of quads by TOKENS
// tokens in registers, always in f32.

#if HALF
alias Stored = vec4h;
#else
alias Stored = vec4f;
#endif

// The weight tiles are indexed by column, then by `tx`.
var<workgroup> tile_a: array<Stored, 32u * THREADS_X>;
var<workgroup> tile_b: array<Stored, 32u * THREADS_X>;
var<workgroup> tile_x: array<Stored, 8u * TILE_TOKENS>;

// Returns the index in `tile_x` of four columns of a token. The swizzle avoids bank conflicts both
// along a token and along a column.
fn x_index(token: u32, col4: u32) -> u32 {
    return 8u * token + (col4 ^ (token % 8u));
}

fn widened(a: Stored, b: Stored, c: Stored, d: Stored) -> mat4x4f {
    return mat4x4f(vec4f(a), vec4f(b), vec4f(c), vec4f(d));
}

fn run(group: u32, thread: u32) {
    let work = find_work(group);
    if is_idle(work) {
        return;
    }
    let tx = thread % THREADS_X;
    let ty = thread / THREADS_X;
    prepare(work.tile, thread);

    // Eight neighbouring threads copy a token's block.
    var x_rows: array<u32, COPIES>;
    for (var i = 0u; i < COPIES; i++) { // unroll
#if HALF
        x_rows[i] = staged_row(work.job, thread / 8u + i * THREADS_X);
#else
        x_rows[i] = x_row(work.job, thread / 8u + i * THREADS_X);
#endif
    }

    var sums: array<mat2x4f, TOKENS>;
    for (var block = work.first_block; block < work.end_block; block++) {
        // The loads come before the barrier, to overlap with the threads that are still
        // multiplying.
        let pair = decode_pair(work.tile, tx, work.job.matrix, block, ty);
        var xs = array<Stored, COPIES>();
        for (var i = 0u; i < COPIES; i++) { // unroll
#if HALF
            xs[i] = staged(x_rows[i] * ROW_VECS + 8u * block + thread % 8u);
#else
            xs[i] = read_x(x_rows[i], work.job.matrix * BY_HEAD, 8u * block + thread % 8u);
#endif
        }
        workgroupBarrier();
        for (var i = 0u; i < 4u; i++) { // unroll
            tile_a[(4u * ty + i) * THREADS_X + tx] = Stored(pair[0][i]);
            tile_b[(4u * ty + i) * THREADS_X + tx] = Stored(pair[1][i]);
        }
        for (var i = 0u; i < COPIES; i++) { // unroll
            tile_x[x_index(thread / 8u + i * THREADS_X, thread % 8u)] = xs[i];
        }
        workgroupBarrier();

        for (var col4 = 0u; col4 < 8u; col4++) {
            let at = (4u * col4 + vec4u(0u, 1u, 2u, 3u)) * THREADS_X + tx;
            let a = widened(tile_a[at.x], tile_a[at.y], tile_a[at.z], tile_a[at.w]);
            let b = widened(tile_b[at.x], tile_b[at.y], tile_b[at.z], tile_b[at.w]);
            for (var i = 0u; i < TOKENS; i++) { // unroll
                let x = vec4f(tile_x[x_index(ty, col4) + 8u * THREADS_Y * i]);
                sums[i] = mat2x4f(accumulate(sums[i][0], a, x), accumulate(sums[i][1], b, x));
            }
        }
    }
    store_all_sums(work, tx, ty, sums);
}
