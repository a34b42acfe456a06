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

fn scaled(levels: mat4x4f, by: Scales) -> mat4x4f {
    return mat4x4f(
        by.scale * levels[0] - by.offset,
        by.scale * levels[1] - by.offset,
        by.scale * levels[2] - by.offset,
        by.scale * levels[3] - by.offset,
    );
}

// `sum + w * x` as one chain of fused multiply-adds, which a compiler may not find by itself.
fn accumulate(sum: vec4f, w: mat4x4f, x: vec4f) -> vec4f {
    return fma(w[3], x.wwww, fma(w[2], x.zzzz, fma(w[1], x.yyyy, fma(w[0], x.xxxx, sum))));
}
