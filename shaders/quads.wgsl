// Reads activations four at a time. From column START on, a row is divided into heads of LEN
// values. Reading past the end of a head gives zeros.

fn read(row: u32, head: u32, quad: u32) -> vec4f {
    let first = row * STRIDE + START + head * LEN;
#if ALIGNED
    return load(first / 4u + quad);
#else
    let cols = 4u * quad + vec4u(0u, 1u, 2u, 3u);
    let at = first + min(cols, vec4u(LEN - 1u));
    let values = vec4f(load(at.x), load(at.y), load(at.z), load(at.w));
    return select(vec4f(), values, cols < vec4u(LEN));
#endif
}
