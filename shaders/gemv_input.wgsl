// A block of activations, as the four threads that share a block of weights need it.
//
// With SHARED each thread loads and normalises only its own eight columns, and the four trade
// them. With BYTES they first round the block to bytes, so that a word is four columns.
// Otherwise every thread loads all of it.

#if EARLY_NORM
var<private> token_moments: array<vec2f, TOKENS>;
#elif LATE_NORM
// Of this thread's own columns.
var<private> squares: array<f32, TOKENS>;
#endif

struct Input {
#if BYTES
    own: vec2u,
    scale: f32,
#elif SHARED
    own: mat2x4f,
#endif
    // With SHARED, of the half of the block that has `own`. Otherwise of the run so far.
    sum: f32,
}

var<private> taken: array<Input, TOKENS>;

fn x_row(job: Job, token: u32) -> u32 {
    return (job.first_row + token) / REPEATS;
}

fn raw_input(job: Job, token: u32, four: u32) -> vec4f {
    return read_x(x_row(job, token), job.matrix * BY_HEAD, four);
}

fn normalized(x: vec4f, token: u32, four: u32) -> vec4f {
#if EARLY_NORM
    return (x - token_moments[token].x) * token_moments[token].y * gain(four) + bias(four);
#else
    return x * gain(four);
#endif
}

// Starts on a block. Of twins, only the first reading counts towards the norm.
fn take(job: Job, token: u32, block: u32, quad: u32, is_first_reading: bool) {
    let four = 8u * block + 2u * quad;
    let raw = mat2x4f(raw_input(job, token, four), raw_input(job, token, four + 1u));
#if LATE_NORM
    if is_first_reading {
        squares[token] += dot(raw[0], raw[0]) + dot(raw[1], raw[1]);
    }
#endif
#if SHARED
    let own = mat2x4f(normalized(raw[0], token, four), normalized(raw[1], token, four + 1u));
#if BYTES
    let sizes = max(abs(own[0]), abs(own[1]));
    var largest = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
    largest = max(largest, quadSwapX(largest));
    largest = max(largest, quadSwapY(largest));
    let words = vec2u(to_bytes(own[0], largest), to_bytes(own[1], largest));
    let sum = f32(byte_sum(words.x) + byte_sum(words.y));
    taken[token] = Input(words, largest * (1.0 / 127.0), sum + quadSwapX(sum));
#else
    let pairs = own[0] + own[1];
    let sum = (pairs.x + pairs.y) + (pairs.z + pairs.w);
    taken[token] = Input(own, sum + quadSwapX(sum));
#endif
#endif
}

// Columns `4 * four` to `4 * four + 3` of the block.
fn input(job: Job, token: u32, block: u32, four: u32) -> Four {
#if SHARED
    let own = taken[token].own[four % 2u];
    // A broadcast needs a constant, which `four` is once this is inlined.
    switch four / 2u {
        case 0u: { return quadBroadcast(own, 0u); }
        case 1u: { return quadBroadcast(own, 1u); }
        case 2u: { return quadBroadcast(own, 2u); }
        default: { return quadBroadcast(own, 3u); }
    }
#else
    let x = normalized(raw_input(job, token, 8u * block + four), token, 8u * block + four);
    taken[token].sum += (x.x + x.y) + (x.z + x.w);
    return x;
#endif
}

// The sum of the run that has just ended, which is `part` of `runs`.
fn end_run(token: u32, part: u32, runs: u32) -> f32 {
    let sum = taken[token].sum;
#if SHARED
    if runs == 1u {
        return sum + quadSwapY(sum);
    } else if part == 0u {
        return quadBroadcast(sum, 0u);
    }
    return quadBroadcast(sum, 2u);
#else
    taken[token].sum = 0.0;
    return sum;
#endif
}
