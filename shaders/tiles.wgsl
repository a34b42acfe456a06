// The tiling that every GEMM kernel shares.
//
// A workgroup is THREADS_X by THREADS_Y threads, and takes a tile of 2 * THREADS_X quads of weight
// rows by TILE_TOKENS tokens. A thread has a pair of quads, `a` and `b`. In a GATED branch they are
// the same rows of the gate and up weights; otherwise they lie THREADS_X quads apart. `decode_pair`
// and `epilogue` forward to the branch that a tile is in, as in gemv.wgsl.
//
// With SPLIT_K, if there are fewer than MIN_WORKGROUPS tiles, several workgroups divide the blocks
// of one tile. Each writes partial sums, and gemm_reduce.wgsl adds those up.

const THREADS_Y = 8u;
const TILE_TOKENS = THREADS_Y * TOKENS;

// Up to TILE_TOKENS rows of the result that use one matrix of the stack.
struct Job {
    matrix: u32,
    first: u32,
    count: u32,
}

#if EXPERTS
// group_experts.wgsl describes the layout of the jobs. One past the last has no rows. There is no
// early return, after which FXC would take the barriers to be in varying control flow.
fn find_job(index: u32) -> Job {
    let at = 1u + row_count() + 3u * min(index, grouped(0u) - 1u);
    return Job(grouped(at), grouped(at + 1u), select(0u, grouped(at + 2u), index < grouped(0u)));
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

// This must agree with `SplitK::count` in src/gpu/lower/gemm.rs.
fn splits() -> u32 {
#if SPLIT_K
    let tiles = UNITS * MATRICES * div_ceil(row_count(), TILE_TOKENS);
    return clamp(MIN_WORKGROUPS / tiles, 1u, MAX_SPLITS);
#else
    return 1u;
#endif
}

struct Work {
    group: u32,
    job: Job,
    tile: u32,
    first_block: u32,
    end_block: u32,
}

fn find_work(group: u32) -> Work {
    // A kernel takes DEPTH blocks at a time.
    let blocks = (group % splits() + vec2u(0u, 1u)) * opaque(BLOCKS / DEPTH) / splits() * DEPTH;
    let tile = group / splits();
#if EXPERTS
    return Work(group, find_job(tile / UNITS), tile % UNITS, blocks.x, blocks.y);
#else
    // The tiles that share weights are neighbours, so that all but the first find them in cache.
    // Those past the last matrix get a job without rows.
    let runs = div_ceil(row_count(), TILE_TOKENS);
    let matrix = tile / runs / UNITS;
    let job = select(runs * MATRICES, tile % runs * MATRICES + matrix, matrix < MATRICES);
    return Work(group, find_job(job), tile / runs % UNITS, blocks.x, blocks.y);
#endif
}

fn is_idle(work: Work) -> bool {
    return work.job.count == 0u || work.job.matrix - FIRST_MATRIX >= MATRICES;
}

// Returns the row of the input for a token of the tile. Tokens past the end repeat the last one.
fn x_row(job: Job, token: u32) -> u32 {
    return result_row(job, min(token, job.count - 1u)) / REPEATS;
}

// Like `x_row`, but returns the index among the heads that stage.wgsl wrote.
fn staged_row(job: Job, token: u32) -> u32 {
    return x_row(job, token) * HEADS + job.matrix * BY_HEAD;
}

fn partial_index(group: u32, tx: u32, token: u32) -> u32 {
    return 2u * ((group * TILE_TOKENS + token) * THREADS_X + tx);
}

fn tile_epilogue(work: Work, tx: u32, token: u32, sums: mat2x4f) {
    let row = result_row(work.job, token);
#if GATED
    epilogue(work.tile, tx, work.job.matrix, row, sums[0], sums[1]);
#else
    epilogue(work.tile, tx, work.job.matrix, row, sums[0], vec4f());
    epilogue(work.tile, tx + THREADS_X, work.job.matrix, row, sums[1], vec4f());
#endif
}

#if !EPILOGUE_ONLY
// Takes a pair of quads' sums over this workgroup's blocks, and either stores them as partial sums
// or runs the epilogue.
fn store_sums(work: Work, tx: u32, token: u32, raw: mat2x4f) {
#if HALF
    let shift = staged(staged_row(work.job, token) * ROW_VECS + 8u * BLOCKS).x;
    let sums = raw * ldexp(1.0f, i32(shift));
#else
    let sums = raw;
#endif
#if SPLIT_K
    if splits() > 1u {
        store_partial(partial_index(work.group, tx, token), sums[0]);
        store_partial(partial_index(work.group, tx, token) + 1u, sums[1]);
        return;
    }
#endif
    tile_epilogue(work, tx, token, sums);
}

// Stores the sums of a thread that has tokens `ty`, `ty + THREADS_Y` and so on.
fn store_all_sums(work: Work, tx: u32, ty: u32, all: array<mat2x4f, TOKENS>) {
    // The array is shifted and not indexed, so that it stays in registers without unrolling the
    // epilogue.
    var sums = all;
    for (var token = ty; token < work.job.count; token += THREADS_Y) {
        store_sums(work, tx, token, sums[0]);
        for (var i = 0u; i < TOKENS; i++) { // unroll
            sums[i] = sums[min(i + 1u, TOKENS - 1u)];
        }
    }
}
#endif
