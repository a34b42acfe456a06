// GEMV: weight matrices times one row of activations, or times up to TOKENS rows in one pass over
// the weights.
//
// A workgroup takes a unit of UNIT_STRIPS strips. A thread takes four rows of each, and every
// (JOB_THREADS / 4)th block, so that the workgroup reads a strip sequentially. The threads' sums
// are reduced in workgroup memory, and one thread for each quad and token runs the epilogue.
//
// A dispatch may span several branches, such as Q, K and V: `multiply` and `epilogue` forward to
// the branch that a unit is in. A GATED branch has two weights, gate and up, and reads one after
// the other.
//
// Two kinds of matmul in an MoE layer are divided differently:
//
// - A router has too few strips to fill a device, so with SPLIT_K, SPLITS workgroups divide the
//   blocks of each, and route.wgsl adds up their sums.
// - With SUMS_EXPERTS, a workgroup runs a job for each of a token's CHOICES experts side by side,
//   and adds up their results, which saves the dispatch that would.

// Some rows of the result, and the matrix of the stack that they use.
struct Job {
    matrix: u32,
    first_row: u32,
    rows: u32,
}

// A thread's accumulators, indexed by token and then by strip.
alias Sums = array<vec4f, SUMS>;

// How many threads add up to one partial sum. Shuffles are cheap within 16 lanes.
const PARTIAL_WIDTH = clamp(min(SHUFFLE_WIDTH, JOB_THREADS), QUADS, 16u);
const PARTIALS = THREADS / PARTIAL_WIDTH;
const JOB_PARTIALS = JOB_THREADS / PARTIAL_WIDTH;

var<workgroup> partials: array<vec4f, BRANCH_WEIGHTS * PARTIALS * SUMS * QUADS>;
#if LATE_NORM
var<workgroup> partial_squares: array<f32, THREADS / SHUFFLE_WIDTH * TOKENS>;
#endif

// The result is uniform across the workgroup, so a short batch skips the work of its missing
// tokens.
fn has_token(job: Job, token: u32) -> bool {
    return token == 0u || token < job.rows;
}

// Adds up neighbouring threads' sums for one weight of the branch, and stores them in `partials`.
fn store_partial_sums(weight: u32, sums: Sums, thread: u32) {
    let first = (weight * PARTIALS + thread / PARTIAL_WIDTH) * SUMS * QUADS + thread % QUADS;
    for (var i = 0u; i < SUMS; i++) { // unroll
        let sum = reduce_sum(sums[i], thread, QUADS, PARTIAL_WIDTH);
        if thread % PARTIAL_WIDTH < QUADS {
            partials[first + i * QUADS] = sum;
        }
    }
}

// Returns the whole sum of a quad and token, for the job with this index in the workgroup.
fn sum_partials(weight: u32, job: u32, slot: u32) -> vec4f {
    var sum = vec4f();
    for (var part = 0u; part < JOB_PARTIALS; part++) {
        sum += partials[(weight * PARTIALS + job * JOB_PARTIALS + part) * SUMS * QUADS + slot];
    }
    return sum;
}

fn store_partial_squares(job: Job, blocks: vec2u, thread: u32) {
#if LATE_NORM
    for (var token = 0u; token < TOKENS; token++) { // unroll
        let own = own_squares(job, token, blocks, thread);
        let sum = reduce_sum(vec4f(own), thread, 1u, SHUFFLE_WIDTH).x;
        if thread % SHUFFLE_WIDTH == 0u {
            partial_squares[thread / SHUFFLE_WIDTH * TOKENS + token] = sum;
        }
    }
#endif
}

fn sum_squares(token: u32) -> f32 {
    var sum = 0.0;
#if LATE_NORM
    for (var part = 0u; part < THREADS / SHUFFLE_WIDTH; part++) {
        sum += partial_squares[part * TOKENS + token];
    }
#endif
    return sum;
}

// An RMS norm scales a whole row by one factor, so it can be applied after the matmul.
fn norm_factor(token: u32) -> f32 {
#if LATE_NORM
    return inverseSqrt(sum_squares(token) / f32(GROUP) + EPS);
#else
    return 1.0;
#endif
}

// Rounds a thread's quad of a unit's results for the next GEMV, if there is one that wants that.
fn pass_on(row: u32, unit: u32, thread: u32, y: vec4f, is_live: bool) {
#if ROUNDS
    let own = unit * UNIT_QUADS + thread % UNIT_QUADS;
    let col4 = min(own, ROUNDED_QUADS - 1u);
    round_quad(row * ROUNDED_QUADS + col4, y, next_gain(col4), is_live && own == col4);
#endif
}

#if SUMS_EXPERTS
var<workgroup> expert_results: array<vec4f, CHOICES * UNIT_QUADS>;

fn run(group: u32, thread: u32) {
    let token = group / UNITS;
    let unit = group % UNITS;
    if token * CHOICES >= row_count() {
        return;
    }
    // Threads past the last expert repeat it.
    let own_row = token * CHOICES + min(thread / JOB_THREADS, CHOICES - 1u);
    prepare(unit, thread);
    multiply(unit, Job(expert(own_row), own_row, 1u), vec2u(0u, BLOCKS), thread);
    workgroupBarrier();

    if thread < CHOICES * UNIT_QUADS {
        let row = token * CHOICES + thread / UNIT_QUADS;
        let quad = thread % UNIT_QUADS;
        let sums = sum_partials(0u, thread / UNIT_QUADS, quad);
        expert_results[thread] = epilogue(unit, quad, expert(row), row, sums, vec4f());
    }
    workgroupBarrier();

    var y = vec4f();
    let first = 4u * (unit * UNIT_QUADS + thread);
    if thread < UNIT_QUADS && first < WIDTH {
        for (var choice = 0u; choice < CHOICES; choice++) {
            y += expert_results[choice * UNIT_QUADS + thread];
        }
        for (var i = 0u; i < 4u; i++) { // unroll
            y[i] = mapped_total(token, first + i, y[i], 0.0);
            write_total(token, first + i, y[i]);
        }
    }
    pass_on(token, unit, thread, y, thread < UNIT_QUADS);
}
#else
fn run(group: u32, thread: u32) {
    // The batches of one strip are neighbouring workgroups, so all but the first find it in cache.
    let batches = div_ceil(row_count(), TOKENS);
    let first_row = group % batches * TOKENS;
    let rows = min(row_count() - first_row, TOKENS);
    let split = group / batches % SPLITS;
    let blocks = (split + vec2u(0u, 1u)) * BLOCKS / SPLITS;
    let unit = group / batches / SPLITS % UNITS;
#if EXPERTS
    let matrix = expert(first_row);
    if group >= batches * UNITS {
        return;
    }
#else
    let matrix = FIRST_MATRIX + group / batches / SPLITS / UNITS;
#endif
    if matrix - FIRST_MATRIX >= MATRICES {
        return;
    }

    prepare(unit, thread);
#if EARLY_NORM
    for (var token = 0u; token < TOKENS; token++) { // unroll
        if token < rows {
            token_moments[token] = moments((first_row + token) / REPEATS, 0u, thread);
        }
    }
#endif
    let job = Job(matrix, first_row, rows);
    multiply(unit, job, blocks, thread);
    store_partial_squares(job, blocks, thread);
    workgroupBarrier();

    let token = thread / UNIT_QUADS;
    let quad = thread % UNIT_QUADS;
    var y = vec4f();
    if token < rows {
#if SPLIT_K
        let at = ((first_row + token) * SPLITS + split) * (ROUTER_QUADS + 1u);
        if unit * UNIT_QUADS + quad < ROUTER_QUADS {
            store_split(at + 1u + unit * UNIT_QUADS + quad, sum_partials(0u, 0u, thread));
        }
        if unit == 0u && quad == 0u {
            store_split(at, vec4f(sum_squares(token)));
        }
#else
        let factor = norm_factor(token);
        let a = sum_partials(0u, 0u, thread) * factor;
#if GATED
        let b = sum_partials(1u, 0u, thread) * factor;
#else
        let b = vec4f();
#endif
        y = epilogue(unit, quad, matrix, first_row + token, a, b);
#endif
    }
    pass_on(first_row + token, unit, thread, y, token < rows);
}
#endif
