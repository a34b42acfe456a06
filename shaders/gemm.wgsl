// Matrices times many rows of activations, in the tiles of tiles.wgsl.
//
// For each block of 32 columns a workgroup decodes the weights and copies the activations to
// workgroup memory, with HALF as f16. Then a thread multiplies a pair of quads by TOKENS tokens in
// registers, always in f32.

#if HALF
alias Stored = vec4h;
#else
alias Stored = vec4f;
#endif

// Indexed by column, then by thread across.
var<workgroup> tile_a: array<Stored, 32u * ACROSS>;
var<workgroup> tile_b: array<Stored, 32u * ACROSS>;
var<workgroup> tile_x: array<Stored, 8u * TILE_TOKENS>;

// Four columns of a token. The swizzle spreads both a token and a column over all the banks.
fn x_index(token: u32, four: u32) -> u32 {
    return 8u * token + (four ^ (token % 8u));
}

fn widened(a: Stored, b: Stored, c: Stored, d: Stored) -> mat4x4f {
    return mat4x4f(vec4f(a), vec4f(b), vec4f(c), vec4f(d));
}

fn run(group: u32, thread: u32) {
    let work = find_work(group);
    if is_idle(work) {
        return;
    }
    let across = thread % ACROSS;
    let down = thread / ACROSS;
    prepare(work.tile, thread);

    // Eight neighbouring threads copy a token's block.
    var x_rows: array<u32, COPIES>;
    for (var i = 0u; i < COPIES; i++) { // unroll
#if HALF
        x_rows[i] = staged_row(work.job, thread / 8u + i * ACROSS);
#else
        x_rows[i] = x_row(work.job, thread / 8u + i * ACROSS);
#endif
    }

    var sums = array<mat2x4f, TOKENS>();
    for (var block = work.first_block; block < work.end_block; block++) {
        // The loads come before the barrier, to overlap with the threads that still multiply.
        let pair = decode_pair(work.tile, across, work.job.matrix, block, down);
        var xs: array<Stored, COPIES>;
        for (var i = 0u; i < COPIES; i++) { // unroll
#if HALF
            xs[i] = staged(x_rows[i] * ROW_FOURS + 8u * block + thread % 8u);
#else
            xs[i] = read_x(x_rows[i], work.job.matrix * BY_HEAD, 8u * block + thread % 8u);
#endif
        }
        workgroupBarrier();
        for (var i = 0u; i < 4u; i++) { // unroll
            tile_a[(4u * down + i) * ACROSS + across] = Stored(pair[0][i]);
            tile_b[(4u * down + i) * ACROSS + across] = Stored(pair[1][i]);
        }
        for (var i = 0u; i < COPIES; i++) { // unroll
            tile_x[x_index(thread / 8u + i * ACROSS, thread % 8u)] = xs[i];
        }
        workgroupBarrier();

        for (var four = 0u; four < 8u; four++) {
            let at = (4u * four + vec4u(0u, 1u, 2u, 3u)) * ACROSS + across;
            let a = widened(tile_a[at.x], tile_a[at.y], tile_a[at.z], tile_a[at.w]);
            let b = widened(tile_b[at.x], tile_b[at.y], tile_b[at.z], tile_b[at.w]);
            for (var i = 0u; i < TOKENS; i++) { // unroll
                let x = vec4f(tile_x[x_index(down, four) + 8u * DOWN * i]);
                sums[i] = mat2x4f(accumulate(sums[i][0], a, x), accumulate(sums[i][1], b, x));
            }
        }
    }
    deliver_all(work, across, down, sums);
}
