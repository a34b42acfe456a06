// What all weight layouts have in common.
//
// A matrix is stored in strips of LANES rows, and a strip in blocks of 32 columns. Within a block
// each item is stored for all the rows at once, so a vec4u is the same word of four rows (a quad),
// and the QUADS threads that share a block read neighbouring vectors. Every vec4f here has one
// component for each row of a quad.

const QUADS = LANES / 4u;

// Where one quad's part of a block lies. Offsets count the bytes of a single row.
struct Block {
    quad: u32,
    span: u32,
    groups: u32,
    codes: u32,
}

// weight = scale * level - offset
struct Scales {
    scale: vec4f,
    offset: vec4f,
}

// A run's share of a product, from its levels' dot product and the sum of its activations.
fn weigh(dots: Dot, x_sum: f32, by: Scales) -> vec4f {
    return by.scale * vec4f(dots) - by.offset * x_sum;
}

// The types of four columns: of a quad's levels, of a token's activations, and of their product.
#if BYTES
alias Levels = vec4u;
alias Four = u32;
alias Dot = vec4i;

struct Decoded {
    levels: Levels,
    by: Scales,
}

fn scaled(levels: Levels, by: Scales) -> Decoded {
    return Decoded(levels, by);
}

fn accumulate(sum: Dot, w: Levels, x: Four) -> Dot {
    let low = vec2i(dot4I8Packed(w.x, x), dot4I8Packed(w.y, x));
    return sum + vec4i(low, dot4I8Packed(w.z, x), dot4I8Packed(w.w, x));
}
#else
alias Levels = mat4x4f;
alias Four = vec4f;
alias Dot = vec4f;
alias Decoded = mat4x4f;

fn scaled(levels: Levels, by: Scales) -> Decoded {
    return mat4x4f(
        by.scale * levels[0] - by.offset,
        by.scale * levels[1] - by.offset,
        by.scale * levels[2] - by.offset,
        by.scale * levels[3] - by.offset,
    );
}

// `sum + w * x` as one chain of fused multiply-adds, which a compiler may not find by itself.
fn accumulate(sum: Dot, w: Levels, x: Four) -> Dot {
    return fma(w[3], x.wwww, fma(w[2], x.zzzz, fma(w[1], x.yyyy, fma(w[0], x.xxxx, sum))));
}
#endif
