// One shard of one branch of a matmul: STRIPS strips, from FIRST_STRIP on, of MATRICES matrices of
// ROWS rows. A workgroup takes a unit of UNIT_QUADS quads. BY_HEAD is 1 if each matrix has its own
// head of the input and of the result, and otherwise 0.
//
// The epilogue works on one quad, so that quad must hold two whole pairs for RoPE. For NeoX-style
// RoPE, whose pairs lie half a head apart, the rows are stored in the order that `columns` gives.

#if !EPILOGUE_ONLY
fn prepare(unit: u32, thread: u32) {
    prepare_a(thread);
#if GATED
    prepare_b(thread);
#endif
}

fn strip_index(matrix: u32, strip: u32) -> u32 {
    return (matrix - FIRST_MATRIX) * STRIPS + strip;
}
#endif

// Returns the columns of the result that the four stored rows from `first` on produce.
fn columns(first: u32) -> vec4u {
#if ROPE_NEOX
    if first % HEAD_DIM < 2u * ROPE_PAIRS {
        return first - first % HEAD_DIM / 2u + vec4u(0u, 1u, ROPE_PAIRS, ROPE_PAIRS + 1u);
    }
#endif
    let cols = first + vec4u(0u, 1u, 2u, 3u);
    return select(min(cols, vec4u(ROWS - 1u)), cols, ROWS % 4u == 0u);
}

#if ROPE
fn rotated(y: vec4f, row: u32, pair: u32) -> vec4f {
    if pair >= ROPE_PAIRS {
        return y;
    }
    let cosines = vec2f(angle(row, pair), angle(row, pair + 1u));
    let sines = vec2f(angle(row, ROPE_PAIRS + pair), angle(row, ROPE_PAIRS + pair + 1u));
#if ROPE_NEOX
    return vec4f(y.xy * cosines - y.zw * sines, y.xy * sines + y.zw * cosines);
#else
    return vec4f(y.xz * cosines - y.yw * sines, y.xz * sines + y.yw * cosines).xzyw;
#endif
}
#endif

// Writes the results of a quad's sums, and also returns them.
fn epilogue(unit: u32, quad: u32, matrix: u32, row: u32, a: vec4f, b: vec4f) -> vec4f {
    let first = FIRST_STRIP * LANES + 4u * (unit * UNIT_QUADS + quad);
    if first >= min(ROWS, (FIRST_STRIP + STRIPS) * LANES) {
        return vec4f();
    }
    let cols = matrix * BY_HEAD * ROWS + columns(first);
    var y = vec4f(
        mapped(row, cols.x, a.x, b.x),
        mapped(row, cols.y, a.y, b.y),
        mapped(row, cols.z, a.z, b.z),
        mapped(row, cols.w, a.w, b.w),
    );
#if ROPE
    y = rotated(y, row, first % HEAD_DIM / 2u);
#endif
#if CACHE
    write_cache(row, cols.x, y.xy);
    if ROWS % 4u == 0u || first + 2u < ROWS {
        write_cache(row, cols.z, y.zw);
    }
#elif !SUMS_EXPERTS
    for (var i = 0u; i < 4u; i++) { // unroll
        if ROWS % 4u == 0u || first + i < ROWS {
            write(row, cols[i], y[i]);
        }
    }
#endif
    return y;
}
