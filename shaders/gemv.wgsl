// GEMV: weight matrices times one row of activations, or times up to TOKENS rows in one pass over
// the weights.
//
// A workgroup takes a unit of UNIT_STRIPS strips. A thread takes four rows of each, and every
// (THREADS / 4)th block, so that the workgroup reads a strip sequentially. The threads' sums are
// reduced in workgroup memory, and one thread for each quad and token runs the epilogue.
//
// A dispatch may span several branches, such as Q, K and V: `multiply` and `epilogue` forward to
// the branch that a unit is in. A GATED branch has two weights, gate and up, and reads one after
// the other.

// The rows of the result that a workgroup computes, and the matrix of the stack that they use.
struct Job {
    matrix: u32,
    first_row: u32,
    rows: u32,
}

// A thread's accumulators, indexed by token and then by strip.
alias Sums = array<vec4f, SUMS>;

var<workgroup> partials: array<vec4f, BRANCH_WEIGHTS * MAX_PARTIALS * SUMS * QUADS>;
#if LATE_NORM
var<workgroup> partial_squares: array<f32, MAX_SUBGROUPS * TOKENS>;
#endif

// The result is uniform across the workgroup, so a short batch skips the work of its missing
// tokens.
fn has_token(job: Job, token: u32) -> bool {
    return token == 0u || token < job.rows;
}

// Returns `iterations` in a form that the compiler cannot evaluate, so that it does not unroll a
// loop. The value is unchanged, since a step always has a token.
fn opaque(iterations: u32) -> u32 {
    return select(iterations * min(step.tokens, 1u), 1u, iterations == 1u);
}

// Returns how many threads add up to one partial sum. Shuffles are cheap within 16 lanes.
fn partial_width() -> u32 {
    return clamp(subgroup_width, QUADS, 16u);
}

// Adds up neighbouring threads' sums for one weight of the branch, and stores them in `partials`.
fn store_partial_sums(weight: u32, sums: Sums, job: Job, thread: u32) {
    let first = (weight * MAX_PARTIALS + thread / partial_width()) * SUMS * QUADS + thread % QUADS;
    for (var i = 0u; i < SUMS; i++) { // unroll
        if has_token(job, i / UNIT_STRIPS) {
            var sum = sums[i];
#if SUBGROUPS
            if partial_width() > 4u {
                sum += subgroupShuffleXor(sum, 4u);
            }
            if partial_width() > 8u {
                sum += subgroupShuffleXor(sum, 8u);
            }
#endif
            if thread % partial_width() < QUADS {
                partials[first + i * QUADS] = sum;
            }
        }
    }
}

fn sum_partials(weight: u32, slot: u32) -> vec4f {
    var sum = vec4f();
    for (var part = 0u; part < THREADS / partial_width(); part++) {
        sum += partials[(weight * MAX_PARTIALS + part) * SUMS * QUADS + slot];
    }
    return sum;
}

// An RMS norm scales a whole row by one factor, so it can be applied after the matmul.
fn norm_factor(token: u32) -> f32 {
#if LATE_NORM
    var sum = 0.0;
    for (var part = 0u; part < THREADS / subgroup_width; part++) {
        sum += partial_squares[part * TOKENS + token];
    }
    return inverseSqrt(sum / f32(GROUP) + EPS);
#else
    return 1.0;
#endif
}

fn run(group: u32, thread: u32) {
    // The batches of one strip are neighbouring workgroups, so all but the first find it in cache.
    let batches = div_ceil(row_count(), TOKENS);
    let first_row = group % batches * TOKENS;
    let rows = min(row_count() - first_row, TOKENS);
    let unit = group / batches % UNITS;
#if EXPERTS
    let job = Job(expert(first_row), first_row, rows);
    if group >= batches * UNITS {
        return;
    }
#else
    let job = Job(FIRST_MATRIX + group / batches / UNITS, first_row, rows);
#endif
    if job.matrix - FIRST_MATRIX >= MATRICES {
        return;
    }

    prepare(unit, thread);
#if EARLY_NORM
    for (var token = 0u; token < TOKENS; token++) { // unroll
        if has_token(job, token) {
            token_moments[token] = moments(x_row(job, token), 0u, thread);
        }
    }
#endif
    multiply(unit, job, thread);
#if LATE_NORM
    for (var token = 0u; token < TOKENS; token++) { // unroll
#if SUBGROUPS
        partial_squares[thread / subgroup_width * TOKENS + token] = subgroupAdd(squares[token]);
#else
        partial_squares[thread * TOKENS + token] = squares[token];
#endif
    }
#endif
    workgroupBarrier();

    let token = thread / UNIT_QUADS;
    if token < rows {
        let factor = norm_factor(token);
        let a = sum_partials(0u, thread) * factor;
#if GATED
        let b = sum_partials(1u, thread) * factor;
#else
        let b = vec4f();
#endif
        epilogue(unit, thread % UNIT_QUADS, job.matrix, first_row + token, a, b);
    }
}
