// Normalises the input of a GEMM and converts it to f16 or int8, so that no tile repeats that work.
// A workgroup takes one of a row's HEADS heads, which is BLOCKS blocks long.
//
// As int8, a block is two vectors of bytes, and a third with the sums of its two halves and its
// scale. As f16, a head's values are followed by the exponent of the power of two that brought them
// into range, since some models' activations exceed 65,504.

var<private> group_moments: vec2f;

fn input(group: u32, col4: u32) -> vec4f {
    let x = read_x(group / HEADS, group % HEADS, col4);
#if NORM
    return (x - group_moments.x) * group_moments.y * gain(col4) + bias(col4);
#else
    return x;
#endif
}

// Magnitudes are compared as integers, so that a NaN is the largest and propagates.
fn amax_bits(x: vec4f) -> u32 {
    let magnitudes = bitcast<vec4u>(x) & vec4u(0x7fffffffu);
    return max(max(magnitudes.x, magnitudes.y), max(magnitudes.z, magnitudes.w));
}

fn run(group: u32, thread: u32) {
    if group >= row_count() * HEADS {
        return;
    }
#if NORM
    group_moments = moments(group, 0u, thread);
#endif
#if INT8
    for (var block = thread; block < BLOCKS; block += THREADS) {
        var x = array<vec4f, 8>();
        var bits = 0u;
        for (var i = 0u; i < 8u; i++) { // unroll
            x[i] = input(group, 8u * block + i);
            bits = max(bits, amax_bits(x[i]));
        }
        let amax = bitcast<f32>(bits);
        var words = array<vec4u, 2>();
        var sums = vec2i();
        for (var i = 0u; i < 8u; i++) { // unroll
            words[i / 4u][i % 4u] = pack_int8(x[i], amax);
            sums[i / 4u] += sum_int8(words[i / 4u][i % 4u]);
        }
        let at = 3u * (group * BLOCKS + block);
        store(at, words[0]);
        store(at + 1u, words[1]);
        store(at + 2u, bitcast<vec4u>(vec4f(vec2f(sums), amax / 127.0, 0.0)));
    }
#else
    var bits = 0u;
    for (var col4 = thread; col4 < 8u * BLOCKS; col4 += THREADS) {
        bits = max(bits, amax_bits(input(group, col4)));
    }
    // The shift brings the largest magnitude to between 2^13 and 2^14.
    let exponent = reduce_max(vec4f(f32(bits >> 23u)), thread, THREADS).x;
    let shift = max(i32(exponent) - 127 - 13, -100);
    for (var col4 = thread; col4 < 8u * BLOCKS; col4 += THREADS) {
        store(group * ROW_VECS + col4, vec4h(ldexp(input(group, col4), vec4i(-shift))));
    }
    if thread == 0u {
        store(group * ROW_VECS + 8u * BLOCKS, vec4h(f16(shift)));
    }
#endif
}
