// Matrices times many rows of activations, in tiles.
//
// A workgroup is ACROSS by 8 threads, and takes 2 * ACROSS quads of weight rows by 8 * TOKENS
// tokens. For each block of 32 columns it decodes the weights and copies the activations to
// workgroup memory; then a thread multiplies two quads, `a` and `b`, by TOKENS tokens in registers.
// With TWIN weights `a` and `b` are the same rows of gate and up, and otherwise ACROSS quads apart.
//
// `decode_pair` and `finish` go to the piece that a tile is in, as in gemv.wgsl.

const DOWN = 8u;
const TILE_TOKENS = DOWN * TOKENS;

// Indexed by column, then by thread across.
var<workgroup> tile_a: array<vec4f, 32u * ACROSS>;
var<workgroup> tile_b: array<vec4f, 32u * ACROSS>;
var<workgroup> tile_x: array<vec4f, 8u * TILE_TOKENS>;

// Four columns of a token. The swizzle spreads both a token and a column over all the banks.
fn x_index(token: u32, four: u32) -> u32 {
    return 8u * token + (four ^ (token % 8u));
}

// Up to TILE_TOKENS rows of the result that use one matrix of the stack.
struct Job {
    matrix: u32,
    first: u32,
    count: u32,
}

#if EXPERTS
// group_experts.wgsl has the layout.
fn find_job(index: u32) -> Job {
    if index >= grouped(0u) {
        return Job();
    }
    let at = 1u + row_count() + 3u * index;
    return Job(grouped(at), grouped(at + 1u), grouped(at + 2u));
}

fn result_row(job: Job, token: u32) -> u32 {
    return grouped(1u + job.first + token);
}
#else
fn find_job(index: u32) -> Job {
    let first = min(index / MATRICES * TILE_TOKENS, row_count());
    return Job(FIRST_MATRIX + index % MATRICES, first, min(row_count() - first, TILE_TOKENS));
}

fn result_row(job: Job, token: u32) -> u32 {
    return job.first + token;
}
#endif

fn run(group: u32, thread: u32) {
    let tile = group % UNITS;
    let job = find_job(group / UNITS);
    if job.count == 0u || job.matrix - FIRST_MATRIX >= MATRICES {
        return;
    }
    let across = thread % ACROSS;
    let down = thread / ACROSS;
    prepare(tile, thread);

    // Eight neighbouring threads copy a token's block. Tokens past the last repeat it.
    var x_rows: array<u32, COPIES>;
    for (var i = 0u; i < COPIES; i++) { // unroll
        x_rows[i] = result_row(job, min(thread / 8u + i * ACROSS, job.count - 1u)) / REPEATS;
    }

    var sums = array<mat2x4f, TOKENS>();
    for (var block = 0u; block < BLOCKS; block++) {
        // The loads come before the barrier, to overlap with the threads that still multiply.
        let pair = decode_pair(tile, across, job.matrix, block, down);
        var xs: array<vec4f, COPIES>;
        for (var i = 0u; i < COPIES; i++) { // unroll
            xs[i] = read_x(x_rows[i], job.matrix * BY_HEAD, 8u * block + thread % 8u);
        }
        workgroupBarrier();
        for (var i = 0u; i < 4u; i++) { // unroll
            tile_a[(4u * down + i) * ACROSS + across] = pair[0][i];
            tile_b[(4u * down + i) * ACROSS + across] = pair[1][i];
        }
        for (var i = 0u; i < COPIES; i++) { // unroll
            tile_x[x_index(thread / 8u + i * ACROSS, thread % 8u)] = xs[i];
        }
        workgroupBarrier();

        for (var four = 0u; four < 8u; four++) {
            let at = (4u * four + vec4u(0u, 1u, 2u, 3u)) * ACROSS + across;
            let a = mat4x4f(tile_a[at.x], tile_a[at.y], tile_a[at.z], tile_a[at.w]);
            let b = mat4x4f(tile_b[at.x], tile_b[at.y], tile_b[at.z], tile_b[at.w]);
            for (var i = 0u; i < TOKENS; i++) { // unroll
                let x = tile_x[x_index(down, four) + 8u * DOWN * i];
                sums[i] = mat2x4f(accumulate(sums[i][0], a, x), accumulate(sums[i][1], b, x));
            }
        }
    }

    // The sums shift down, so that they stay in registers with only one copy of the epilogue.
    for (var token = down; token < job.count; token += DOWN) {
        let row = result_row(job, token);
#if TWIN
        finish(tile, across, job.matrix, row, sums[0][0], sums[0][1]);
#else
        finish(tile, across, job.matrix, row, sums[0][0], vec4f());
        finish(tile, across + ACROSS, job.matrix, row, sums[0][1], vec4f());
#endif
        for (var i = 0u; i < TOKENS; i++) { // unroll
            sums[i] = sums[min(i + 1u, TOKENS - 1u)];
        }
    }
}
