// Matrices times one row of activations, or times up to TOKENS rows for one reading of the weights.
//
// A workgroup takes a unit of DEEP strips. A thread takes four rows of each, and every
// (THREADS / 4)th block, so the workgroup reads a strip front to back. The threads' sums meet in
// workgroup memory, and one thread for each quad and token runs the epilogue.
//
// A dispatch may span several pieces, such as Q, K and V: `multiply` and `finish` go to the piece
// that a unit is in. A piece with TWIN weights, gate and up, reads one and then the other.

// The rows of the result that a workgroup computes, and the matrix of the stack that they use.
struct Job {
    matrix: u32,
    first_row: u32,
    rows: u32,
}

// Token by token, and then strip by strip.
alias Sums = array<vec4f, SUMS>;

var<workgroup> parts: array<vec4f, SIDES * MOST_PARTS * SUMS * QUADS>;
#if LATE_NORM
var<workgroup> square_parts: array<f32, MOST_SUBGROUPS * TOKENS>;
#endif

// The same for the whole workgroup, so a short batch skips the work of the tokens that it lacks.
fn has(job: Job, token: u32) -> bool {
    return token == 0u || token < job.rows;
}

// A step always has a token, but a compiler that cannot count a loop's turns has to keep the loop.
fn hidden(turns: u32) -> u32 {
    return select(turns * min(step.tokens, 1u), 1u, turns == 1u);
}

// The threads whose sums make one part. Shuffles among sixteen are the cheap ones.
fn part_width() -> u32 {
    return clamp(subgroup_width, QUADS, 16u);
}

// Adds up neighbours' sums of one of the twins, and leaves them in `parts`.
fn leave(side: u32, sums: Sums, job: Job, thread: u32) {
    let first = (side * MOST_PARTS + thread / part_width()) * SUMS * QUADS + thread % QUADS;
    for (var i = 0u; i < SUMS; i++) { // unroll
        if has(job, i / DEEP) {
            var sum = sums[i];
#if SUBGROUPS
            if part_width() > 4u {
                sum += subgroupShuffleXor(sum, 4u);
            }
            if part_width() > 8u {
                sum += subgroupShuffleXor(sum, 8u);
            }
#endif
            if thread % part_width() < QUADS {
                parts[first + i * QUADS] = sum;
            }
        }
    }
}

fn total(side: u32, slot: u32) -> vec4f {
    var sum = vec4f();
    for (var part = 0u; part < THREADS / part_width(); part++) {
        sum += parts[(side * MOST_PARTS + part) * SUMS * QUADS + slot];
    }
    return sum;
}

// An RMS norm is a factor, so it can wait until the product is known.
fn norm_factor(token: u32) -> f32 {
#if LATE_NORM
    var sum = 0.0;
    for (var part = 0u; part < THREADS / subgroup_width; part++) {
        sum += square_parts[part * TOKENS + token];
    }
    return inverseSqrt(sum / f32(GROUP) + EPS);
#else
    return 1.0;
#endif
}

fn run(group: u32, thread: u32) {
    // Batches of one strip are neighbours, so all but the first find it in the cache.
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
        if has(job, token) {
            token_moments[token] = moments(x_row(job, token), 0u, thread);
        }
    }
#endif
    multiply(unit, job, thread);
#if LATE_NORM
    for (var token = 0u; token < TOKENS; token++) { // unroll
#if SUBGROUPS
        square_parts[thread / subgroup_width * TOKENS + token] = subgroupAdd(squares[token]);
#else
        square_parts[thread * TOKENS + token] = squares[token];
#endif
    }
#endif
    workgroupBarrier();

    let token = thread / UNIT_QUADS;
    if token < rows {
        let factor = norm_factor(token);
        let a = total(0u, thread) * factor;
#if TWIN
        let b = total(1u, thread) * factor;
#else
        let b = vec4f();
#endif
        finish(unit, thread % UNIT_QUADS, job.matrix, first_row + token, a, b);
    }
}
