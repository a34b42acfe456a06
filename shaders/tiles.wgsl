// How every GEMM divides its work.
//
// A workgroup is ACROSS by DOWN threads, and takes a tile of 2 * ACROSS quads of weight rows by
// TILE_TOKENS tokens. Quads come in pairs `a` and `b`: with TWIN weights the same rows of gate and
// up, and otherwise ACROSS quads apart. `decode_pair` and `finish` go to the piece that a tile is
// in, as in gemv.wgsl.
//
// With SPLIT, where there are fewer than FILL tiles, several workgroups share the blocks of one.
// Each leaves a part, and gemm_join.wgsl adds those up.

const DOWN = 8u;
const TILE_TOKENS = DOWN * TOKENS;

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

// `Split::count` in lower/gemm.rs is the same.
fn splits() -> u32 {
#if SPLIT
    let tiles = UNITS * MATRICES * div_ceil(row_count(), TILE_TOKENS);
    return clamp(FILL / tiles, 1u, MOST_SPLITS);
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
    let blocks = (group % splits() + vec2u(0u, 1u)) * BLOCKS / splits();
    let tile = group / splits();
    return Work(group, find_job(tile / UNITS), tile % UNITS, blocks.x, blocks.y);
}

fn is_idle(work: Work) -> bool {
    return work.job.count == 0u || work.job.matrix - FIRST_MATRIX >= MATRICES;
}

// The row of the input for a token of the tile. Tokens past the last repeat it.
fn x_row(job: Job, token: u32) -> u32 {
    return result_row(job, min(token, job.count - 1u)) / REPEATS;
}

// The same among the heads that stage.wgsl leaves.
fn staged_row(job: Job, token: u32) -> u32 {
    return x_row(job, token) * HEADS + job.matrix * BY_HEAD;
}

fn part_index(group: u32, across: u32, token: u32) -> u32 {
    return 2u * ((group * TILE_TOKENS + token) * ACROSS + across);
}

fn conclude(work: Work, across: u32, token: u32, sums: mat2x4f) {
    let row = result_row(work.job, token);
#if TWIN
    finish(work.tile, across, work.job.matrix, row, sums[0], sums[1]);
#else
    finish(work.tile, across, work.job.matrix, row, sums[0], vec4f());
    finish(work.tile, across + ACROSS, work.job.matrix, row, sums[1], vec4f());
#endif
}

#if !JOINS
// Takes a pair of quads' sums over the work's blocks.
fn deliver(work: Work, across: u32, token: u32, raw: mat2x4f) {
#if HALF
    let shift = staged(staged_row(work.job, token) * ROW_FOURS + 8u * BLOCKS).x;
    let sums = raw * ldexp(1.0f, i32(shift));
#else
    let sums = raw;
#endif
#if SPLIT
    if splits() > 1u {
        store_part(part_index(work.group, across, token), sums[0]);
        store_part(part_index(work.group, across, token) + 1u, sums[1]);
        return;
    }
#endif
    conclude(work, across, token, sums);
}

// For a thread that has tokens `down`, `down + DOWN` and so on.
fn deliver_all(work: Work, across: u32, down: u32, all: array<mat2x4f, TOKENS>) {
    // The sums shift down, so that they stay in registers with only one copy of the epilogue.
    var sums = all;
    for (var token = down; token < work.job.count; token += DOWN) {
        deliver(work, across, token, sums[0]);
        for (var i = 0u; i < TOKENS; i++) { // unroll
            sums[i] = sums[min(i + 1u, TOKENS - 1u)];
        }
    }
}
#endif
