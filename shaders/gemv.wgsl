// Matrices times one row of activations, or times TOKENS rows for one reading of the weights.
//
// A workgroup takes one strip. A thread takes four of its rows and every SLICES-th block, so the
// workgroup reads the strip front to back. The slices' sums meet in workgroup memory, and one
// thread for each quad and token runs the epilogue.
//
// A dispatch may span several pieces, such as Q, K and V: `multiply` and `finish` go to the piece
// that a strip is in. A piece with TWIN weights, gate and up, has sums `a` and `b`.

// The rows of the result that a workgroup computes, and the matrix of the stack that they use.
struct Job {
    matrix: u32,
    first_row: u32,
}

struct Sum {
    a: vec4f,
#if TWIN
    b: vec4f,
#endif
    // Of the activations. An RMS norm is a factor, so it can wait until the product is known.
    squares: f32,
}

alias Sums = array<Sum, TOKENS>;

var<workgroup> parts: array<Sum, MOST_PARTS * TOKENS * QUADS>;

#if EARLY_NORM
var<private> token_moments: array<vec2f, TOKENS>;
#endif

fn x_row(job: Job, token: u32) -> u32 {
    return min(job.first_row + token, row_count() - 1u) / REPEATS;
}

fn normalized(x: vec4f, token: u32, four: u32) -> vec4f {
#if EARLY_NORM
    return (x - token_moments[token].x) * token_moments[token].y * gain(four) + bias(four);
#else
    return x * gain(four);
#endif
}

fn add(sum: ptr<function, Sum>, other: Sum) {
    (*sum).a += other.a;
#if TWIN
    (*sum).b += other.b;
#endif
    (*sum).squares += other.squares;
}

// Adds up the slices that are in one subgroup.
fn subgroup_total(own: Sum) -> Sum {
    var sum = own;
#if SUBGROUPS
    for (var mask = QUADS; mask < subgroup_width; mask *= 2u) {
        sum.a += subgroupShuffleXor(sum.a, mask);
#if TWIN
        sum.b += subgroupShuffleXor(sum.b, mask);
#endif
#if LATE_NORM
        sum.squares += subgroupShuffleXor(sum.squares, mask);
#endif
    }
#endif
    return sum;
}

fn run(group: u32, thread: u32) {
    // Batches of one strip are neighbours, so all but the first find it in the cache.
    let batches = div_ceil(row_count(), TOKENS);
    let first_row = group % batches * TOKENS;
    let strip = group / batches % UNITS;
#if EXPERTS
    let job = Job(expert(first_row), first_row);
    if group >= batches * UNITS {
        return;
    }
#else
    let job = Job(FIRST_MATRIX + group / batches / UNITS, first_row);
#endif
    if job.matrix - FIRST_MATRIX >= MATRICES {
        return;
    }

    prepare(strip, thread);
#if EARLY_NORM
    for (var token = 0u; token < TOKENS; token++) { // unroll
        token_moments[token] = moments(x_row(job, token), 0u, thread);
    }
#endif
    let sums = multiply(strip, job, thread);

    let width = max(subgroup_width, QUADS);
    for (var token = 0u; token < TOKENS; token++) { // unroll
        let sum = subgroup_total(sums[token]);
        if thread % width < QUADS {
            parts[(thread / width * TOKENS + token) * QUADS + thread % QUADS] = sum;
        }
    }
    workgroupBarrier();

    let row = first_row + thread / QUADS;
    if thread >= TOKENS * QUADS || row >= row_count() {
        return;
    }
    var sum = parts[thread];
    for (var part = 1u; part < THREADS / width; part++) {
        add(&sum, parts[part * TOKENS * QUADS + thread]);
    }
#if LATE_NORM
    let factor = inverseSqrt(sum.squares / f32(GROUP) + EPS);
#else
    const factor = 1.0;
#endif
#if TWIN
    finish(strip, thread % QUADS, job.matrix, row, sum.a * factor, sum.b * factor);
#else
    finish(strip, thread % QUADS, job.matrix, row, sum.a * factor, vec4f());
#endif
}
