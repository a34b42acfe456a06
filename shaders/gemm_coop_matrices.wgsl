// gemm.wgsl with cooperative matrices (tensor cores): f16 fragments of SIZE by SIZE, accumulated in
// f32.
//
// For each block, a thread dequantises half of one row's weights into the tile `w`, and copies
// octets of activations into `x`. It issues the loads for the next block before it multiplies.
//
// The tile is divided among ROW_SUBGROUPS by TOKEN_SUBGROUPS subgroups. That is all of them if the
// driver uses its widest subgroups; any others only help to dequantise.

const TILE_ROWS = 8u * THREADS_X;
const MULTIPLIERS = ROW_SUBGROUPS * TOKEN_SUBGROUPS;
const FRAGMENT_PAIRS = SIZE / 8u;

// The layout of a fragment across threads is unspecified, so the sums reach the epilogue through
// workgroup memory, one fragment of each subgroup at a time.
var<workgroup> results: array<f32, MULTIPLIERS * SIZE * SIZE>;

var<private> sums: array<Accumulator, FRAGMENTS>;
// Where a thread's octets of activations start, and those of the next block. Four neighbouring
// threads copy a token's block.
var<private> sources: array<u32, COPIES>;
var<private> next_octets: array<vec4u, COPIES>;

// Returns the line of `w` and the token at which one of a subgroup's fragments starts.
fn origin(subgroup: u32, fragment: u32) -> vec2u {
    return SIZE * vec2u(
        subgroup % ROW_SUBGROUPS * ROW_FRAGMENTS + fragment % ROW_FRAGMENTS,
        subgroup / ROW_SUBGROUPS * TOKEN_FRAGMENTS + fragment / ROW_FRAGMENTS,
    );
}

fn multiply_block() {
    let first = origin(subgroup_index, 0u);
    for (var slice = 0u; slice < BLOCK_FRAGMENTS; slice++) { // unroll
        var w: array<Operand_w, ROW_FRAGMENTS>;
        for (var r = 0u; r < ROW_FRAGMENTS; r++) { // unroll
            w[r] = fragment_w(first.x + r * SIZE, slice * SIZE);
        }
        for (var t = 0u; t < TOKEN_FRAGMENTS; t++) { // unroll
            let x = fragment_x(first.y + t * SIZE, slice * SIZE);
            for (var r = 0u; r < ROW_FRAGMENTS; r++) { // unroll
                sums[t * ROW_FRAGMENTS + r] = coopMultiplyAdd(x, w[r], sums[t * ROW_FRAGMENTS + r]);
            }
        }
    }
}

fn load_sums(at: u32) -> vec4f {
    return vec4f(results[at], results[at + 1u], results[at + 2u], results[at + 3u]);
}

fn store_fragments(work: Work, thread: u32) {
    for (var fragment = 0u; fragment < FRAGMENTS; fragment++) {
        workgroupBarrier();
        for (var i = 0u; i < FRAGMENTS; i++) { // unroll
            if i == fragment && is_among(MULTIPLIERS) {
                coopStoreT(sums[i], &results[subgroup_index * SIZE * SIZE], SIZE);
            }
        }
        workgroupBarrier();
        for (var pair = thread; pair < MULTIPLIERS * SIZE * FRAGMENT_PAIRS; pair += THREADS) {
            let first = origin(pair / (SIZE * FRAGMENT_PAIRS), fragment);
            let token = first.y + pair / FRAGMENT_PAIRS % SIZE;
            if token < work.job.count {
                let pair_sums = mat2x4f(load_sums(8u * pair), load_sums(8u * pair + 4u));
                store_sums(work, first.x / 8u + pair % FRAGMENT_PAIRS, token, pair_sums);
            }
        }
    }
}

// stage.wgsl's vectors are bound two at a time, so that no driver has to merge their loads.
fn staged(at: u32) -> vec4h {
    let octet = staged_octet(at / 2u);
    return bitcast<vec4h>(select(octet.xy, octet.zw, at % 2u == 1u));
}

// Issues a thread's loads for a block.
fn fetch(work: Work, block: u32, thread: u32) {
    is_replaying = false;
    _ = decode_row(work.tile, thread % TILE_ROWS, work.job.matrix, block, thread / TILE_ROWS);
    for (var i = 0u; i < COPIES; i++) { // unroll
        next_octets[i] = staged_octet(sources[i] + 4u * block);
    }
}

// Stages the block that has been fetched, fetches the next, and multiplies.
fn advance(work: Work, block: u32, thread: u32) {
    let row = thread % TILE_ROWS;
    let half = thread / TILE_ROWS;
    is_replaying = true;
    let weights = decode_row(work.tile, row, work.job.matrix, block, half);
    workgroupBarrier();
    // The two quads of a pair are neighbours in `w`, so that one fragment has both.
    let line = row % (4u * THREADS_X) / 4u * 8u + row / (4u * THREADS_X) * 4u + row % 4u;
    for (var col4 = 0u; col4 < 4u; col4++) { // unroll
        store_w(line, 4u * half + col4, vec4h(weights[col4]));
    }
    for (var i = 0u; i < COPIES; i++) { // unroll
        let token = (thread + i * THREADS) / 4u;
        if 4u * TILE_TOKENS >= THREADS || token < TILE_TOKENS {
            store_x(token, thread % 4u * 2u, bitcast<vec4h>(next_octets[i].xy));
            store_x(token, thread % 4u * 2u + 1u, bitcast<vec4h>(next_octets[i].zw));
        }
    }
    workgroupBarrier();

    fetch(work, min(block + 1u, work.end_block - 1u), thread);
#if EXPERTS
    // An expert with few rows leaves some subgroups without tokens.
    if is_among(MULTIPLIERS) && origin(subgroup_index, 0u).y < work.job.count {
#else
    if is_among(MULTIPLIERS) {
#endif
        multiply_block();
    }
}

fn run(group: u32, thread: u32) {
    let work = find_work(group);
    if is_idle(work) {
        return;
    }
    prepare(work.tile, thread);
    for (var i = 0u; i < COPIES; i++) { // unroll
        let token = (thread + i * THREADS) / 4u;
        sources[i] = staged_row(work.job, token) * (ROW_VECS / 2u) + thread % 4u;
    }
    fetch(work, work.first_block, thread);
    // The first block is apart so that the sums enter the loop in the aligned registers of a
    // product. From zeros, Mesa's compiler for NVIDIA moves them about in every iteration.
    advance(work, work.first_block, thread);
    for (var block = work.first_block + 1u; block < work.end_block; block++) {
        advance(work, block, thread);
    }
    store_fragments(work, thread);
}
