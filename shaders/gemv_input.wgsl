// Loads a block of activations for gemv.wgsl, for the four threads that share a block of weights.
//
// With QUAD_SHARED, each thread loads and normalises only its own eight columns, and the four
// exchange them by quad broadcasts. With INT8 as well, they first quantise the block, so that a
// word is four columns. Without QUAD_SHARED, every thread loads the whole block.

#if EARLY_NORM
var<private> token_moments: array<vec2f, TOKENS>;
#elif LATE_NORM
// Each token's sum of squares over this thread's own columns.
var<private> squares: array<f32, TOKENS>;
#endif

struct Input {
#if INT8
    own: vec2u,
    scale: f32,
#elif QUAD_SHARED
    own: mat2x4f,
#endif
    // The sum of the activations: with QUAD_SHARED over the half of the block that contains `own`,
    // and otherwise over the current run so far.
    sum: f32,
}

var<private> block_inputs: array<Input, TOKENS>;

fn x_row(job: Job, token: u32) -> u32 {
    return (job.first_row + token) / REPEATS;
}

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

// Starts on a block. A gated branch reads the input twice, and only the first pass counts towards
// the norm.
fn load_input(job: Job, token: u32, block: u32, quad: u32, is_first_pass: bool) {
    let col4 = 8u * block + 2u * quad;
    let raw = mat2x4f(raw_input(job, token, col4), raw_input(job, token, col4 + 1u));
#if LATE_NORM
    if is_first_pass {
        squares[token] += dot(raw[0], raw[0]) + dot(raw[1], raw[1]);
    }
#endif
#if QUAD_SHARED
    let own = mat2x4f(normalized(raw[0], token, col4), normalized(raw[1], token, col4 + 1u));
#if INT8
    let magnitudes = max(abs(own[0]), abs(own[1]));
    var amax = max(max(magnitudes.x, magnitudes.y), max(magnitudes.z, magnitudes.w));
    amax = max(amax, quadSwapX(amax));
    amax = max(amax, quadSwapY(amax));
    let words = vec2u(pack_int8(own[0], amax), pack_int8(own[1], amax));
    let sum = f32(sum_int8(words.x) + sum_int8(words.y));
    block_inputs[token] = Input(words, amax * (1.0 / 127.0), sum + quadSwapX(sum));
#else
    let pairs = own[0] + own[1];
    let sum = (pairs.x + pairs.y) + (pairs.z + pairs.w);
    block_inputs[token] = Input(own, sum + quadSwapX(sum));
#endif
#endif
}

// Returns columns `4 * col4` to `4 * col4 + 3` of the block.
fn input(job: Job, token: u32, block: u32, col4: u32) -> Activations {
#if QUAD_SHARED
    let own = block_inputs[token].own[col4 % 2u];
    // A broadcast needs a constant lane, and `col4` is a constant once this is inlined.
    switch col4 / 2u {
        case 0u: { return quadBroadcast(own, 0u); }
        case 1u: { return quadBroadcast(own, 1u); }
        case 2u: { return quadBroadcast(own, 2u); }
        default: { return quadBroadcast(own, 3u); }
    }
#else
    let x = normalized(raw_input(job, token, 8u * block + col4), token, 8u * block + col4);
    block_inputs[token].sum += (x.x + x.y) + (x.z + x.w);
    return x;
#endif
}

// Returns the sum of the activations of the run that has just ended, which is number `part` of
// `runs`.
fn end_run(token: u32, part: u32, runs: u32) -> f32 {
    let sum = block_inputs[token].sum;
#if QUAD_SHARED
    if runs == 1u {
        return sum + quadSwapY(sum);
    } else if part == 0u {
        return quadBroadcast(sum, 0u);
    }
    return quadBroadcast(sum, 2u);
#else
    block_inputs[token].sum = 0.0;
    return sum;
#endif
}
