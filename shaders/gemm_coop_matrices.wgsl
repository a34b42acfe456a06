// gemm.wgsl with cooperative matrices (tensor cores): f16 fragments of SIZE by SIZE, accumulated in
// f32.
//
// A slice is DEPTH blocks. For each, a thread dequantises HALVES half blocks of one row's weights
// into the tile `w`, and copies octets of activations into `x`. The loads of a slice are issued a
// whole product ahead of their use. With two STAGES, the tiles hold two slices, so that one is
// written while the other is multiplied, and a slice needs only one barrier.
//
// The tile is divided among ROW_SUBGROUPS by TOKEN_SUBGROUPS subgroups. That is all of them if the
// driver uses its widest subgroups; any others only help to dequantise.

const TILE_ROWS = 8u * THREADS_X;
const MULTIPLIERS = ROW_SUBGROUPS * TOKEN_SUBGROUPS;
const TOKEN_OCTETS = 4u * DEPTH;

var<private> sums: array<Accumulator, FRAGMENTS>;
// Where a thread's octets of activations start, and those of the next slice. Neighbouring threads
// copy neighbouring octets of a token.
var<private> sources: array<u32, COPIES>;
var<private> next_octets: array<vec4u, COPIES>;

// Returns the line of `w` and the token at which one of a subgroup's fragments starts.
fn origin(subgroup: u32, fragment: u32) -> vec2u {
    return SIZE * vec2u(
        subgroup % ROW_SUBGROUPS * ROW_FRAGMENTS + fragment % ROW_FRAGMENTS,
        subgroup / ROW_SUBGROUPS * TOKEN_FRAGMENTS + fragment / ROW_FRAGMENTS,
    );
}

fn multiply(stage: u32) {
    let first = origin(subgroup_index, 0u) + stage * vec2u(TILE_ROWS, TILE_TOKENS);
    for (var col = 0u; col < SLICE_FRAGMENTS; col++) { // unroll
        var w: array<Operand_w, ROW_FRAGMENTS>;
        for (var r = 0u; r < ROW_FRAGMENTS; r++) { // unroll
            w[r] = transposed_w(first.x + r * SIZE, col * SIZE);
        }
        for (var t = 0u; t < TOKEN_FRAGMENTS; t++) { // unroll
            let x = rows_x(first.y + t * SIZE, col * SIZE);
            for (var r = 0u; r < ROW_FRAGMENTS; r++) { // unroll
                sums[t * ROW_FRAGMENTS + r] = coopMultiplyAdd(x, w[r], sums[t * ROW_FRAGMENTS + r]);
            }
        }
    }
}

// The sums reach the epilogue through `results`, one fragment of each subgroup at a time.
fn store_fragments(work: Work, thread: u32) {
    const LINE_PAIRS = SIZE / 8u;
    for (var fragment = 0u; fragment < FRAGMENTS; fragment++) {
        workgroupBarrier();
        for (var i = 0u; i < FRAGMENTS; i++) { // unroll
            if i == fragment && is_among(MULTIPLIERS) {
                put_results(subgroup_index * SIZE, 0u, sums[i]);
            }
        }
        workgroupBarrier();
        let pair = thread % LINE_PAIRS;
        for (var line = thread / LINE_PAIRS; line < LINES_results; line += THREADS / LINE_PAIRS) {
            let first = origin(line / SIZE, fragment);
            let token = first.y + line % SIZE;
            if token < work.job.count {
                let a = load_results(line, 2u * pair);
                let b = load_results(line, 2u * pair + 1u);
                store_sums(work, first.x / 8u + pair, token, mat2x4f(a, b));
            }
        }
    }
}

// stage.wgsl's vectors are bound two at a time, so that no driver has to merge their loads.
fn staged(at: u32) -> vec4h {
    let octet = staged_octet(at / 2u);
    return bitcast<vec4h>(select(octet.xy, octet.zw, at % 2u == 1u));
}

// Returns the index within a slice of one of a thread's half blocks.
fn own_half(thread: u32, i: u32) -> u32 {
    return select(thread / TILE_ROWS, 0u, THREADS == TILE_ROWS) * HALVES + i;
}

fn decode_own(work: Work, slice: u32, thread: u32, i: u32) -> mat4x4f {
    let half = own_half(thread, i);
    recording = i;
    return decode_row(work.tile, thread % TILE_ROWS, work.job.matrix, slice + half / 2u, half % 2u);
}

// Issues a thread's loads for the slice that starts at a block.
fn fetch(work: Work, slice: u32, thread: u32) {
    is_replaying = false;
    for (var i = 0u; i < HALVES; i++) { // unroll
        _ = decode_own(work, slice, thread, i);
    }
    for (var i = 0u; i < COPIES; i++) { // unroll
        next_octets[i] = staged_octet(sources[i] + 4u * slice);
    }
}

// Writes the slice that has been fetched to the tiles.
fn publish(work: Work, slice: u32, stage: u32, thread: u32) {
    is_replaying = true;
    var weights: array<mat4x4h, HALVES>;
    for (var i = 0u; i < HALVES; i++) { // unroll
        weights[i] = mat4x4h(decode_own(work, slice, thread, i));
    }
    if STAGES == 1u {
        workgroupBarrier();
    }
    // The two quads of a pair are neighbours in `w`, so that one fragment has both.
    let row = thread % TILE_ROWS;
    let line = row % (4u * THREADS_X) / 4u * 8u + row / (4u * THREADS_X) * 4u + row % 4u;
    for (var i = 0u; i < HALVES; i++) { // unroll
        for (var col4 = 0u; col4 < 4u; col4++) { // unroll
            store_w(stage * TILE_ROWS + line, 4u * own_half(thread, i) + col4, weights[i][col4]);
        }
    }
    for (var i = 0u; i < COPIES; i++) { // unroll
        let token = (thread + i * THREADS) / TOKEN_OCTETS;
        if TOKEN_OCTETS * TILE_TOKENS >= THREADS || token < TILE_TOKENS {
            let words = next_octets[i];
            let octet = mat2x4h(bitcast<vec4h>(words.xy), bitcast<vec4h>(words.zw));
            store_octet_x(stage * TILE_TOKENS + token, thread % TOKEN_OCTETS, octet);
        }
    }
}

// Publishes the slice that has been fetched, fetches the next, and multiplies.
fn advance(work: Work, slice: u32, thread: u32) {
    let stage = slice / DEPTH % STAGES;
    publish(work, slice, stage, thread);
    workgroupBarrier();
    fetch(work, min(slice + DEPTH, work.end_block - DEPTH), thread);
#if EXPERTS
    // An expert with few rows leaves some subgroups without tokens.
    if is_among(MULTIPLIERS) && origin(subgroup_index, 0u).y < work.job.count {
#else
    if is_among(MULTIPLIERS) {
#endif
        multiply(stage);
    }
}

fn run(group: u32, thread: u32) {
    let work = find_work(group);
    if is_idle(work) {
        return;
    }
    prepare(work.tile, thread);
    for (var i = 0u; i < COPIES; i++) { // unroll
        let token = (thread + i * THREADS) / TOKEN_OCTETS;
        sources[i] = staged_row(work.job, token) * (ROW_VECS / 2u) + thread % TOKEN_OCTETS;
    }
    fetch(work, work.first_block, thread);
    // The first slice is apart so that the sums enter the loop in the aligned registers of a
    // product. From zeros, Mesa's compiler for NVIDIA moves them about in every iteration.
    advance(work, work.first_block, thread);
    for (var slice = work.first_block + DEPTH; slice < work.end_block; slice += DEPTH) {
        advance(work, slice, thread);
    }
    store_fragments(work, thread);
}
