// gemm.wgsl on a card's matrix units: f16 fragments of SIZE by SIZE, with sums in f32.
//
// The tile is cut among ROW_WORKERS by TOKEN_WORKERS subgroups, which are all there are if the
// driver runs its widest. Any others only help to decode. Nothing says which thread has which
// number of a fragment, so the sums reach the epilogue through workgroup memory.

const TILE_ROWS = 8u * ACROSS;
// Padded, so that the lines of a fragment lie in different banks.
const W_STRIDE = TILE_ROWS + 8u;
const X_STRIDE = 32u + 8u;

// A line for each column: all the rows of `a`, then those of `b`.
var<workgroup> tile_w: array<f16, 32u * W_STRIDE>;
// A line for each token.
var<workgroup> tile_x: array<f16, TILE_TOKENS * X_STRIDE>;
// A line for each of SIZE tokens.
var<workgroup> tile_y: array<f32, SIZE * TILE_ROWS>;

var<private> sums: array<Sum, ROW_FRAGMENTS * TOKEN_FRAGMENTS>;

fn first_row(worker: u32) -> u32 {
    return worker % ROW_WORKERS * ROW_FRAGMENTS * SIZE;
}

fn multiply_block(worker: u32) {
    let first_token = worker / ROW_WORKERS * TOKEN_FRAGMENTS * SIZE;
    for (var col = 0u; col < 32u; col += SIZE) {
        var w: array<Right, ROW_FRAGMENTS>;
        for (var r = 0u; r < ROW_FRAGMENTS; r++) { // unroll
            let at = col * W_STRIDE + first_row(worker) + r * SIZE;
            w[r] = coopLoadT<Right>(&tile_w[at], W_STRIDE);
        }
        for (var t = 0u; t < TOKEN_FRAGMENTS; t++) { // unroll
            let x = coopLoadT<Left>(&tile_x[(first_token + t * SIZE) * X_STRIDE + col], X_STRIDE);
            for (var r = 0u; r < ROW_FRAGMENTS; r++) { // unroll
                sums[t * ROW_FRAGMENTS + r] = coopMultiplyAdd(x, w[r], sums[t * ROW_FRAGMENTS + r]);
            }
        }
    }
}

// Puts one fragment's sums in `tile_y`.
fn show(sum: Sum, row: u32) {
    coopStoreT(sum, &tile_y[row], TILE_ROWS);
}

fn shown(at: u32) -> vec4f {
    return vec4f(tile_y[at], tile_y[at + 1u], tile_y[at + 2u], tile_y[at + 3u]);
}

fn run(group: u32, thread: u32) {
    let work = find_work(group);
    if is_idle(work) {
        return;
    }
    let across = thread % ACROSS;
    let down = thread / ACROSS;
    let worker = thread / subgroup_width;
    prepare(work.tile, thread);

    // Eight neighbouring threads copy a token's block.
    var sources: array<u32, COPIES>;
    for (var i = 0u; i < COPIES; i++) { // unroll
        sources[i] = staged_row(work.job, thread / 8u + i * ACROSS) * ROW_FOURS + thread % 8u;
    }

    for (var block = work.first_block; block < work.end_block; block++) {
        let pair = decode_pair(work.tile, across, work.job.matrix, block, down);
        var xs: array<vec4h, COPIES>;
        for (var i = 0u; i < COPIES; i++) { // unroll
            xs[i] = staged(sources[i] + 8u * block);
        }
        workgroupBarrier();
        for (var lane = 0u; lane < 4u; lane++) { // unroll
            for (var i = 0u; i < 4u; i++) { // unroll
                let at = (4u * down + i) * W_STRIDE + 4u * across + lane;
                tile_w[at] = f16(pair[0][i][lane]);
                tile_w[at + 4u * ACROSS] = f16(pair[1][i][lane]);
            }
            for (var i = 0u; i < COPIES; i++) { // unroll
                let at = (thread / 8u + i * ACROSS) * X_STRIDE + thread % 8u * 4u + lane;
                tile_x[at] = xs[i][lane];
            }
        }
        workgroupBarrier();
        if worker < ROW_WORKERS * TOKEN_WORKERS {
            multiply_block(worker);
        }
    }

    for (var first = 0u; first < work.job.count; first += SIZE) {
        workgroupBarrier();
        for (var t = 0u; t < TOKEN_FRAGMENTS; t++) { // unroll
            if first == (worker / ROW_WORKERS * TOKEN_FRAGMENTS + t) * SIZE {
                for (var r = 0u; r < ROW_FRAGMENTS; r++) { // unroll
                    show(sums[t * ROW_FRAGMENTS + r], first_row(worker) + r * SIZE);
                }
            }
        }
        workgroupBarrier();
        for (var line = down; line < min(work.job.count - first, SIZE); line += DOWN) {
            let at = line * TILE_ROWS + 4u * across;
            deliver(work, across, first + line, mat2x4f(shown(at), shown(at + 4u * ACROSS)));
        }
    }
}
