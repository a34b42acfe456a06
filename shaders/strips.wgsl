// The types and functions that all weight layouts have in common.
//
// A matrix is stored in strips of LANES rows, and a strip in blocks of 32 columns. Within a block
// each item is stored for all the rows at once, so a vec4u is the same word of four rows (a quad),
// and the QUADS threads that share a block read neighbouring vectors. Every vec4f here has one
// component for each row of a quad.

const QUADS = LANES / 4u;

// The location of one quad's part of a block. Offsets count the bytes of a single row.
struct Block {
    quad: u32,
    // If it is 1, columns are counted from the middle of the block.
    half: u32,
    super_block: u32,
    groups: u32,
    codes: u32,
}

// weight = scale * level - offset
struct Scales {
    scale: vec4f,
    offset: vec4f,
}

// Returns a run's term of a dot product, from the dot product of its levels and the sum of its
// activations.
fn apply_scales(dots: Dot, x_sum: f32, factors: Scales) -> vec4f {
    return factors.scale * vec4f(dots) - factors.offset * x_sum;
}

// The types that hold four columns of a quad's levels, four of a token's activations, and their dot
// products.
#if INT8
alias Levels = vec4u;
alias Activations = u32;
alias Dot = vec4i;

struct Decoded {
    levels: Levels,
    factors: Scales,
}

fn scaled(levels: Levels, factors: Scales) -> Decoded {
    return Decoded(levels, factors);
}

fn accumulate(sum: Dot, w: Levels, x: Activations) -> Dot {
    let low = vec2i(dot4I8Packed(w.x, x), dot4I8Packed(w.y, x));
    return sum + vec4i(low, dot4I8Packed(w.z, x), dot4I8Packed(w.w, x));
}
#else
alias Levels = mat4x4f;
alias Activations = vec4f;
alias Dot = vec4f;
alias Decoded = mat4x4f;

fn scaled(levels: Levels, factors: Scales) -> Decoded {
    return mat4x4f(
        factors.scale * levels[0] - factors.offset,
        factors.scale * levels[1] - factors.offset,
        factors.scale * levels[2] - factors.offset,
        factors.scale * levels[3] - factors.offset,
    );
}

// Computes `sum + w * x` as one chain of fused multiply-adds, which a compiler may not find by
// itself.
fn accumulate(sum: Dot, w: Levels, x: Activations) -> Dot {
    return fma(w[3], x.wwww, fma(w[2], x.zzzz, fma(w[1], x.yyyy, fma(w[0], x.xxxx, sum))));
}
#endif
