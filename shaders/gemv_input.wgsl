// Loads activations for gemv.wgsl, and applies the part of their norm that cannot wait until after
// the matmul.

#if EARLY_NORM
var<private> token_moments: array<vec2f, TOKENS>;
#endif

fn x_row(job: Job, token: u32) -> u32 {
    return (job.first_row + token) / REPEATS;
}

#if INT8
// Returns the index in `rounded` of a block's first vector. rounding.wgsl describes the layout.
fn rounded_block(job: Job, token: u32, block: u32) -> u32 {
    return 4u * ((x_row(job, token) * HEADS + job.matrix * BY_HEAD) * BLOCKS + block);
}

// Returns this thread's share of a token's sum of squares.
fn own_squares(job: Job, token: u32, blocks: vec2u, thread: u32) -> f32 {
    var sum = 0.0;
    if has_token(job, token) {
        for (var half = 2u * blocks.x + thread; half < 2u * blocks.y; half += THREADS) {
            sum += bitcast<f32>(rounded(rounded_block(job, token, 0u) + 2u * half + 1u).z);
        }
    }
    return sum;
}
#else
#if LATE_NORM
// Each token's sum of squares over this thread's own columns.
var<private> squares: array<f32, TOKENS>;

fn own_squares(job: Job, token: u32, blocks: vec2u, thread: u32) -> f32 {
    return squares[token];
}
#endif

fn raw_input(job: Job, token: u32, col4: u32) -> vec4f {
    return read_x(x_row(job, token), job.matrix * BY_HEAD, col4);
}

fn normalized(x: vec4f, token: u32, col4: u32) -> vec4f {
#if EARLY_NORM
    return (x - token_moments[token].x) * token_moments[token].y * gain(col4) + bias(col4);
#else
    return x * gain(col4);
#endif
}

// Returns this thread's eight of a block's columns, as they are in memory. A gated branch reads the
// input twice, and only the first pass `counts` towards the norm.
fn own_input(job: Job, token: u32, col4: u32, counts: bool) -> mat2x4f {
    let raw = mat2x4f(raw_input(job, token, col4), raw_input(job, token, col4 + 1u));
#if LATE_NORM
    squares[token] += select(0.0, dot(raw[0], raw[0]) + dot(raw[1], raw[1]), counts);
#endif
    return raw;
}
#endif
