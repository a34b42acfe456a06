// gemm.wgsl with cooperative matrices (tensor cores): f16 fragments of SIZE by SIZE, accumulated in
// f32.
//
// The tile is divided among ROW_SUBGROUPS by TOKEN_SUBGROUPS subgroups. That is all of them if the
// driver uses its widest subgroups; any others only help to dequantise. The layout of a fragment
// across threads is unspecified, so the sums reach the epilogue through workgroup memory.

const TILE_ROWS = 8u * THREADS_X;
// The strides are padded to avoid bank conflicts between the lines of a fragment.
const W_STRIDE = TILE_ROWS + 8u;
const X_STRIDE = 32u + 8u;

// The weights, with a line for each column: all the rows of `a`, then those of `b`.
var<workgroup> tile_w: array<f16, 32u * W_STRIDE>;
// The activations, with a line for each token.
var<workgroup> tile_x: array<f16, TILE_TOKENS * X_STRIDE>;
// The results, with a line for each of SIZE tokens.
var<workgroup> tile_y: array<f32, SIZE * TILE_ROWS>;

var<private> sums: array<Accumulator, ROW_FRAGMENTS * TOKEN_FRAGMENTS>;

fn first_row(subgroup: u32) -> u32 {
    return subgroup % ROW_SUBGROUPS * ROW_FRAGMENTS * SIZE;
}

fn multiply_block(subgroup: u32) {
    let first_token = subgroup / ROW_SUBGROUPS * TOKEN_FRAGMENTS * SIZE;
    for (var col = 0u; col < 32u; col += SIZE) {
        var w: array<FragmentB, ROW_FRAGMENTS>;
        for (var r = 0u; r < ROW_FRAGMENTS; r++) { // unroll
            let at = col * W_STRIDE + first_row(subgroup) + r * SIZE;
            w[r] = coopLoadT<FragmentB>(&tile_w[at], W_STRIDE);
        }
        for (var t = 0u; t < TOKEN_FRAGMENTS; t++) { // unroll
            let x =
                coopLoadT<FragmentA>(&tile_x[(first_token + t * SIZE) * X_STRIDE + col], X_STRIDE);
            for (var r = 0u; r < ROW_FRAGMENTS; r++) { // unroll
                sums[t * ROW_FRAGMENTS + r] = coopMultiplyAdd(x, w[r], sums[t * ROW_FRAGMENTS + r]);
            }
        }
    }
}

// Puts one fragment's sums in `tile_y`.
fn store_fragment(sum: Accumulator, row: u32) {
    coopStoreT(sum, &tile_y[row], TILE_ROWS);
}

fn load_sums(at: u32) -> vec4f {
    return vec4f(tile_y[at], tile_y[at + 1u], tile_y[at + 2u], tile_y[at + 3u]);
}

fn run(group: u32, thread: u32) {
    let work = find_work(group);
    if is_idle(work) {
        return;
    }
    let tx = thread % THREADS_X;
    let ty = thread / THREADS_X;
    let subgroup = thread / subgroup_width;
    prepare(work.tile, thread);

    // Eight neighbouring threads copy a token's block.
    var sources: array<u32, COPIES>;
    for (var i = 0u; i < COPIES; i++) { // unroll
        sources[i] = staged_row(work.job, thread / 8u + i * THREADS_X) * ROW_VECS + thread % 8u;
    }

    for (var block = work.first_block; block < work.end_block; block++) {
        let pair = decode_pair(work.tile, tx, work.job.matrix, block, ty);
        var xs: array<vec4h, COPIES>;
        for (var i = 0u; i < COPIES; i++) { // unroll
            xs[i] = staged(sources[i] + 8u * block);
        }
        workgroupBarrier();
        for (var lane = 0u; lane < 4u; lane++) { // unroll
            for (var i = 0u; i < 4u; i++) { // unroll
                let at = (4u * ty + i) * W_STRIDE + 4u * tx + lane;
                tile_w[at] = f16(pair[0][i][lane]);
                tile_w[at + 4u * THREADS_X] = f16(pair[1][i][lane]);
            }
            for (var i = 0u; i < COPIES; i++) { // unroll
                let at = (thread / 8u + i * THREADS_X) * X_STRIDE + thread % 8u * 4u + lane;
                tile_x[at] = xs[i][lane];
            }
        }
        workgroupBarrier();
        if subgroup < ROW_SUBGROUPS * TOKEN_SUBGROUPS {
            multiply_block(subgroup);
        }
    }

    for (var first = 0u; first < work.job.count; first += SIZE) {
        workgroupBarrier();
        for (var t = 0u; t < TOKEN_FRAGMENTS; t++) { // unroll
            if first == (subgroup / ROW_SUBGROUPS * TOKEN_FRAGMENTS + t) * SIZE {
                for (var r = 0u; r < ROW_FRAGMENTS; r++) { // unroll
                    store_fragment(sums[t * ROW_FRAGMENTS + r], first_row(subgroup) + r * SIZE);
                }
            }
        }
        workgroupBarrier();
        for (var line = ty; line < min(work.job.count - first, SIZE); line += THREADS_Y) {
            let at = line * TILE_ROWS + 4u * tx;
            let pair_sums = mat2x4f(load_sums(at), load_sums(at + 4u * THREADS_X));
            store_sums(work, tx, first + line, pair_sums);
        }
    }
}
